"""Calls a kernel from XLA, and shares its tasks among XLA's threads."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ...devices import replica_count
from . import loaded, machine
from .code import INDEX, Code, Pointer, Value

Shape = tuple[int, ...]

# The offsets are those of xla/ffi/api/c_api.h, version 0.3, on a 64-bit machine.
#
# The calling thread takes tasks like any other, and waits only for those that have been begun, so it cannot deadlock
# on a busy pool. A helper may therefore start after the call is over, and the last one to leave frees the job:
# {next task, finished tasks, users, tasks, kernel, buffers...}.
#
# A call's last argument is a header of int32: {tasks, replicas, the kernel's key in two words,
# pages to advise for each result..., sizes...}.
_RUNTIME = """
@table = internal global ptr null

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @madvise(ptr, i64, i32)

define internal ptr @field(ptr %struct, i64 %offset) {
  %at = getelementptr i8, ptr %struct, i64 %offset
  %value = load ptr, ptr %at
  ret ptr %value
}

define internal i64 @number(ptr %struct, i64 %offset) {
  %at = getelementptr i8, ptr %struct, i64 %offset
  %value = load i64, ptr %at
  ret i64 %value
}

define internal void @work(ptr %job) {
  %finished = getelementptr i64, ptr %job, i64 1
  %tasks = call i64 @number(ptr %job, i64 24)
  %kernel = call ptr @field(ptr %job, i64 32)
  %buffers = getelementptr i64, ptr %job, i64 5
  br label %take
take:
  %task = atomicrmw add ptr %job, i64 1 monotonic
  %left = icmp ult i64 %task, %tasks
  br i1 %left, label %run, label %end
run:
  call void %kernel(i64 %task, ptr %buffers)
  atomicrmw add ptr %finished, i64 1 release
  br label %take
end:
  ret void
}

define internal void @help(ptr %job) {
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
}

define internal void @bind(ptr %slots, ptr %buffers, i64 %count) {
start:
  br label %next
next:
  %i = phi i64 [0, %start], [%more, %copy]
  %left = icmp ult i64 %i, %count
  br i1 %left, label %copy, label %end
copy:
  %offset = shl i64 %i, 3
  %buffer = call ptr @field(ptr %buffers, i64 %offset)
  %data = call ptr @field(ptr %buffer, i64 24)
  %slot = getelementptr ptr, ptr %slots, i64 %i
  store ptr %data, ptr %slot
  %more = add i64 %i, 1
  br label %next
end:
  ret void
}

define internal void @advise(ptr %results, ptr %words, i64 %count) {
start:
  br label %next
next:
  %i = phi i64 [0, %start], [%more, %skip]
  %left = icmp ult i64 %i, %count
  br i1 %left, label %check, label %end
check:
  %at = getelementptr i32, ptr %words, i64 %i
  %word = load i32, ptr %at
  %wanted = icmp ne i32 %word, 0
  br i1 %wanted, label %ask, label %skip
ask:
  %offset = shl i64 %i, 3
  %data = call ptr @field(ptr %results, i64 %offset)
  %page = call ptr @llvm.ptrmask.p0.i64(ptr %data, i64 -4096)
  %pages = zext i32 %word to i64
  %size = shl i64 %pages, 12
  call i32 @madvise(ptr %page, i64 %size, i32 14)
  br label %skip
skip:
  %more = add i64 %i, 1
  br label %next
end:
  ret void
}

define internal ptr @find(i64 %key) {
start:
  %table = load ptr, ptr @table
  br label %next
next:
  %i = phi i64 [%key, %start], [%more, %next]
  %row = and i64 %i, LAST_ROW
  %offset = shl i64 %row, 4
  %other = call i64 @number(ptr %table, i64 %offset)
  %more = add i64 %i, 1
  %found = icmp eq i64 %other, %key
  br i1 %found, label %end, label %next
end:
  %beside = add i64 %offset, 8
  %kernel = call ptr @field(ptr %table, i64 %beside)
  ret ptr %kernel
}

define void @set_table(ptr %table) {
  store ptr %table, ptr @table
  ret void
}

define ptr @run(ptr %frame) {
start:
  %request = alloca [5 x i64]
  %threads = alloca i64
  %extension = call ptr @field(ptr %frame, i64 8)
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %execute, label %describe
describe:
  %metadata = call ptr @field(ptr %extension, i64 24)
  %version = getelementptr i8, ptr %metadata, i64 8
  store {i64, ptr, i32, i32, i32} {i64 24, ptr null, i32 0, i32 3, i32 0}, ptr %version
  ret ptr null
execute:
  %inputs = call i64 @number(ptr %frame, i64 56)
  %arguments = call ptr @field(ptr %frame, i64 72)
  %outputs = call i64 @number(ptr %frame, i64 96)
  %results = call ptr @field(ptr %frame, i64 112)
  %buffers = add i64 %inputs, %outputs
  %slots = add i64 %buffers, 5
  %bytes = shl i64 %slots, 3
  %job = call ptr @malloc(i64 %bytes)
  %for_inputs = getelementptr ptr, ptr %job, i64 5
  %for_outputs = getelementptr ptr, ptr %for_inputs, i64 %inputs
  call void @bind(ptr %for_inputs, ptr %arguments, i64 %inputs)
  call void @bind(ptr %for_outputs, ptr %results, i64 %outputs)
  %header = call ptr @field(ptr %for_outputs, i64 -8)
  %narrow = load <2 x i32>, ptr %header, align 4
  %counts = zext <2 x i32> %narrow to <2 x i64>
  %tasks = extractelement <2 x i64> %counts, i32 0
  %replicas = extractelement <2 x i64> %counts, i32 1
  %key = call i64 @number(ptr %header, i64 8)
  %kernel = call ptr @find(i64 %key)
  %pages = getelementptr i32, ptr %header, i64 4
  call void @advise(ptr %for_outputs, ptr %pages, i64 %outputs)
  %counted = insertvalue {i64, i64, i64, i64, ptr} {i64 0, i64 0, i64 1, i64 0, ptr null}, i64 %tasks, 3
  %filled = insertvalue {i64, i64, i64, i64, ptr} %counted, ptr %kernel, 4
  store {i64, i64, i64, i64, ptr} %filled, ptr %job
  %api = call ptr @field(ptr %frame, i64 16)
  %context = call ptr @field(ptr %frame, i64 24)
  %head = insertvalue {i64, ptr, ptr, ptr, ptr} {i64 40, ptr null, ptr null, ptr @help, ptr null}, ptr %context, 2
  %several = icmp ugt i64 %tasks, 1
  br i1 %several, label %count, label %work
count:
  store i64 1, ptr %threads
  %question = insertvalue {i64, ptr, ptr, ptr, ptr} %head, ptr %threads, 3
  store {i64, ptr, ptr, ptr, ptr} %question, ptr %request
  %num_threads = call ptr @field(ptr %api, i64 144)
  call ptr %num_threads(ptr %request)
  %pool = load i64, ptr %threads
  %share = udiv i64 %pool, %replicas
  %workers = call i64 @llvm.umin.i64(i64 %share, i64 %tasks)
  %order = insertvalue {i64, ptr, ptr, ptr, ptr} %head, ptr %job, 4
  store {i64, ptr, ptr, ptr, ptr} %order, ptr %request
  br label %hire
hire:
  %hired = phi i64 [1, %count], [%more, %schedule]
  %short = icmp ult i64 %hired, %workers
  br i1 %short, label %schedule, label %work
schedule:
  %users = getelementptr i64, ptr %job, i64 2
  atomicrmw add ptr %users, i64 1 monotonic
  %thread_pool_schedule = call ptr @field(ptr %api, i64 136)
  call ptr %thread_pool_schedule(ptr %request)
  %more = add i64 %hired, 1
  br label %hire
work:
  call void @work(ptr %job)
  %finished = getelementptr i64, ptr %job, i64 1
  br label %wait
wait:
  %done = load atomic i64, ptr %finished acquire, align 8
  %all = icmp eq i64 %done, %tasks
  br i1 %all, label %end, label %yield
yield:
  call i32 @sched_yield()
  br label %wait
end:
  call void @help(ptr %job)
  ret ptr null
}
"""
_KERNEL = """
define void @task(i64 %task, ptr %buffers) "min-legal-vector-width"="512" "probe-stack"="inline-asm" {{
{body}
}}
"""
# As NumPy does, we ask for huge pages (advice 14) under a large array, which spares it most of its page faults.
_PAGE, _HUGE_PAGE = 1 << 12, 1 << 21


@functools.cache
def _runtime() -> Any:
    library = machine.load(_RUNTIME.replace("LAST_ROW", str(loaded.ROWS - 1)), ("run", "set_table"), machine.host())
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["set_table"])(loaded.TABLE.ctypes.data)
    return library


@functools.cache
def _target_name(function: str) -> str:
    """All have one handler. They are for those who read the compiled program, or a profile."""
    name = f"pag_{function.strip('_')}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(_runtime()["run"])), platform="cpu")
    return name


def source(
    target: machine.Machine, write: Callable[..., Any], inputs: int, outputs: int, sizes: Any, params: dict[str, Any]
) -> tuple[str, Any]:
    """The kernel's LLVM assembly, and what `write` returns. `sizes` is the structure of those in the header."""
    code = Code(target)
    slots = [code.emit("ptr", f"getelementptr ptr, ptr %buffers, i64 {slot}") for slot in range(inputs + 1 + outputs)]
    buffers = [Pointer(code, code.emit("ptr", f"load ptr, {slot}").ref) for slot in slots]
    header = buffers.pop(inputs) + 4 + outputs
    if sizes.num_leaves:
        params = {**params, "sizes": sizes.unflatten([(header + i).index() for i in range(sizes.num_leaves)])}
    tasks = write(code, Value(code, INDEX, "%task"), *buffers, **params)
    return _KERNEL.format(body=code.body()), tasks


def _kernel(write: Callable[..., Any], inputs: int, outputs: int, sizes: Any, params: dict[str, Any]) -> loaded.Kernel:
    target = machine.host()
    identity = write.__module__, write.__qualname__, target, inputs, outputs, sizes, sorted(params.items())
    # The same in every process, since compiled programs are kept on disk with it.
    key = int.from_bytes(hashlib.sha256(repr(identity).encode()).digest()[:8], "little") | 1 << 63
    kernel = loaded.find(key)
    if kernel is None:
        text, tasks = source(target, write, inputs, outputs, sizes, params)
        kernel = loaded.Kernel(key, machine.load(text, ("task",), target), tasks)
    loaded.use(kernel)
    return kernel


def launch(
    write: Callable[..., Any],
    inputs: Sequence[jax.Array],
    outputs: Sequence[Shape],
    overwrites: dict[int, int] | None = None,
    sizes: Any = None,
    tasks: int | None = None,
    **params: Any,
) -> list[jax.Array]:
    """Run a kernel on float32 and int32, and return its float32 results, which have the shapes `outputs`.

    `write(code, task, *input pointers, *output pointers, **params)` writes the code of one task, and returns the
    number of tasks unless that is given. `overwrites` maps an input's position to that of a result which takes its
    memory. `sizes` is a tree of ints that `write` gets as values of the run, so that one kernel serves them all.

    The results must not depend on the number of threads.
    """
    numbers, structure = jax.tree.flatten(sizes)
    kernel = _kernel(write, len(inputs), len(outputs), structure, params)
    fresh = [4 * math.prod(shape) * (place not in (overwrites or {}).values()) for place, shape in enumerate(outputs)]
    pages = [size // _PAGE if size >= 2 * _HUGE_PAGE and sys.platform == "linux" else 0 for size in fresh]
    key = np.array([kernel.key], np.uint64).view(np.int32)
    header = np.array([kernel.tasks if tasks is None else tasks, replica_count(), *key, *pages, *numbers], np.int32)
    call = jax.ffi.ffi_call(
        _target_name(write.__name__),
        [jax.ShapeDtypeStruct(shape, np.float32) for shape in outputs],
        input_output_aliases=overwrites,
    )
    return list(call(*[x.astype(np.float32) if x.dtype == np.float16 else x for x in inputs], header))
