"""Calls a kernel from XLA, and shares its tasks among XLA's threads."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from . import machine
from .code import INDEX, Code, Pointer, Value

Shape = tuple[int, ...]

# The offsets are those of xla/ffi/api/c_api.h, version 0.3, on a 64-bit machine.
#
# The calling thread takes tasks like any other, and waits only for those that have been begun, so it cannot deadlock
# on a busy pool. A helper may therefore start after the call is over, and the last one to leave frees the job:
# {next task, finished tasks, users, buffers...}.
_HANDLER = """
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @madvise(ptr, i64, i32)

define internal void @task(i64 %task, ptr %job) noinline "min-legal-vector-width"="512" "probe-stack"="inline-asm" {{
{body}
}}

define internal void @work(ptr %job) noinline {{
  %finished = getelementptr i64, ptr %job, i64 1
  br label %take
take:
  %task = atomicrmw add ptr %job, i64 1 monotonic
  %left = icmp ult i64 %task, {tasks}
  br i1 %left, label %run, label %end
run:
  call void @task(i64 %task, ptr %job)
  atomicrmw add ptr %finished, i64 1 release
  br label %take
end:
  ret void
}}

define internal void @help(ptr %job) noinline {{
  call void @work(ptr %job)
  %users = getelementptr i64, ptr %job, i64 2
  %before = atomicrmw sub ptr %users, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  br i1 %last, label %release, label %end
release:
  call void @free(ptr %job)
  br label %end
end:
  ret void
}}

define internal ptr @field(ptr %struct, i64 %offset) {{
  %at = getelementptr i8, ptr %struct, i64 %offset
  %value = load ptr, ptr %at
  ret ptr %value
}}

define internal void @bind(ptr %job, i64 %slot, ptr %frame, i64 %list, i64 %offset) {{
  %buffers = call ptr @field(ptr %frame, i64 %list)
  %buffer = call ptr @field(ptr %buffers, i64 %offset)
  %data = call ptr @field(ptr %buffer, i64 24)
  %at = getelementptr ptr, ptr %job, i64 %slot
  store ptr %data, ptr %at
  ret void
}}

define internal void @advise(ptr %job, i64 %slot, i64 %size) {{
  %at = getelementptr ptr, ptr %job, i64 %slot
  %data = load ptr, ptr %at
  %page = call ptr @llvm.ptrmask.p0.i64(ptr %data, i64 -4096)
  call i32 @madvise(ptr %page, i64 %size, i32 14)
  ret void
}}

define ptr @handler(ptr %frame) {{
start:
  %request = alloca [5 x i64]
  %threads = alloca i64
  %extension = call ptr @field(ptr %frame, i64 8)
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %execute, label %describe
describe:
  %metadata = call ptr @field(ptr %extension, i64 24)
  %version = getelementptr i8, ptr %metadata, i64 8
  store {{i64, ptr, i32, i32, i32}} {{i64 24, ptr null, i32 0, i32 3, i32 0}}, ptr %version
  ret ptr null
execute:
  %job = call ptr @malloc(i64 {job_bytes})
  store [3 x i64] [i64 0, i64 0, i64 1], ptr %job
{bindings}
  %api = call ptr @field(ptr %frame, i64 16)
  %context = call ptr @field(ptr %frame, i64 24)
  %head = insertvalue {{i64, ptr, ptr, ptr, ptr}} {{i64 40, ptr null, ptr null, ptr @help, ptr null}}, ptr %context, 2
  %several = icmp ugt i64 {tasks}, 1
  br i1 %several, label %count, label %run
count:
  store i64 1, ptr %threads
  %question = insertvalue {{i64, ptr, ptr, ptr, ptr}} %head, ptr %threads, 3
  store {{i64, ptr, ptr, ptr, ptr}} %question, ptr %request
  %num_threads = call ptr @field(ptr %api, i64 144)
  call ptr %num_threads(ptr %request)
  %pool = load i64, ptr %threads
  %share = udiv i64 %pool, {replicas}
  %workers = call i64 @llvm.umin.i64(i64 %share, i64 {tasks})
  %order = insertvalue {{i64, ptr, ptr, ptr, ptr}} %head, ptr %job, 4
  store {{i64, ptr, ptr, ptr, ptr}} %order, ptr %request
  br label %hire
hire:
  %hired = phi i64 [1, %count], [%more, %schedule]
  %short = icmp ult i64 %hired, %workers
  br i1 %short, label %schedule, label %run
schedule:
  %users = getelementptr i64, ptr %job, i64 2
  atomicrmw add ptr %users, i64 1 monotonic
  %thread_pool_schedule = call ptr @field(ptr %api, i64 136)
  call ptr %thread_pool_schedule(ptr %request)
  %more = add i64 %hired, 1
  br label %hire
run:
  call void @work(ptr %job)
  %finished = getelementptr i64, ptr %job, i64 1
  br label %wait
wait:
  %done = load atomic i64, ptr %finished acquire, align 8
  %all = icmp eq i64 %done, {tasks}
  br i1 %all, label %end, label %yield
yield:
  call i32 @sched_yield()
  br label %wait
end:
  call void @help(ptr %job)
  ret ptr null
}}
"""
# Where a call frame keeps its arrays of arguments and of results.
_ARGUMENTS, _RESULTS = 72, 112
_JOB_HEAD = 3
# As NumPy does, we ask for huge pages (advice 14) under a large array, which spares it most of its page faults.
_HUGE_PAGE = 1 << 21


def source(
    target: machine.Machine,
    write: Callable[..., int],
    inputs: int,
    outputs: tuple[int, ...],
    replicas: int,
    params: dict[str, Any],
) -> str:
    """`outputs` has the bytes of each result that takes fresh memory, and 0 for the others."""
    code = Code(target)
    places = [(_ARGUMENTS, i) for i in range(inputs)] + [(_RESULTS, i) for i in range(len(outputs))]
    buffers, bindings = [], []
    for slot, (array, position) in enumerate(places, _JOB_HEAD):
        bindings.append(f"call void @bind(ptr %job, i64 {slot}, ptr %frame, i64 {array}, i64 {8 * position})")
        field = code.emit("ptr", f"getelementptr ptr, ptr %job, i64 {slot}")
        buffers.append(Pointer(code, code.emit("ptr", f"load ptr, {field}").ref))
    for slot, size in enumerate(outputs, _JOB_HEAD + inputs):
        if size >= _HUGE_PAGE * 2 and "linux" in target.triple:
            bindings.append(f"call void @advise(ptr %job, i64 {slot}, i64 {size})")
    tasks = write(code, Value(code, INDEX, "%task"), *buffers, **params)
    size = 8 * (_JOB_HEAD + len(places))
    return _HANDLER.format(
        body=code.body(), bindings="\n".join(bindings), tasks=tasks, replicas=replicas, job_bytes=size
    )


@functools.cache
def _register(name: str, write: Callable[..., int], inputs: int, outputs: Any, replicas: int, params: Any) -> None:
    target = machine.host()
    address = machine.load(source(target, write, inputs, outputs, replicas, dict(params)), "handler", target)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(address)), platform="cpu")


def launch(
    write: Callable[..., int],
    replicas: int,
    inputs: Sequence[jax.Array],
    outputs: Sequence[Shape],
    overwrites: dict[int, int] | None = None,
    **params: Any,
) -> list[jax.Array]:
    """Run a kernel whose floats are all float32, and return its results, which have the shapes `outputs`.

    `write(code, task, *input pointers, *output pointers, **params)` writes the code of one task, and returns the
    number of tasks. `overwrites` maps an input's position to that of a result which takes its memory.

    How the work is divided must not depend on the threads, so that the results do not either.
    """
    fresh = tuple(
        4 * math.prod(shape) * (place not in (overwrites or {}).values()) for place, shape in enumerate(outputs)
    )
    key = (len(inputs), fresh, replicas, tuple(sorted(params.items())))
    name = f"pag_{write.__name__.strip('_')}_{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    _register(name, write, *key)
    call = jax.ffi.ffi_call(
        name, [jax.ShapeDtypeStruct(shape, np.float32) for shape in outputs], input_output_aliases=overwrites
    )
    return list(call(*[x.astype(np.float32) if x.dtype == np.float16 else x for x in inputs]))
