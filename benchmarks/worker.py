"""One contender in a process of its own, so that threads, imports and memory are not shared with its rivals."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

CHECKED_STEPS = 3
_BURST_SECONDS = 0.3


class Contender(NamedTuple):
    """`builder` is "module.function" in `workloads`, and `options` are its keyword arguments."""

    name: str
    builder: str
    options: tuple = ()
    factor: float = 1
    is_ours: bool = False
    checks: bool = True
    kernels: bool = True
    # How far its results may lie from the first contender's, as a share of the largest.
    tolerance: float = 1e-3
    # Whether another process has run it before, with the same cache.
    is_warm: bool = False


def _our_settings(contender, device):
    os.environ.update(PATH="", PAG_IPU_KERNELS=str(int(contender.kernels)))
    from pag_ipu.emulator import inspect
    from pag_ipu.runtime import executable

    executable.default_device = device
    return inspect.run_time_checks(contender.checks)


def counts(executable):
    """What an IPU would get. Code is the ops of every graph once, but for views, which only the emulator can list."""
    from pag_ipu import backend
    from pag_ipu.emulator import inspect
    from pag_ipu.runtime.report import Report

    report = Report(executable)
    code = sum(not op.is_view for op in inspect.list_ops(executable.ir)) if backend.NAME != "sdk" else 0
    return {"code": code, "flops": sum(report.flops.values()), "peak": max(report.peak_bytes.values())}


def _our_program():
    from pag_ipu.emulator import inspect, popxl
    from pag_ipu.runtime.executable import Executable

    things = gc.get_objects()
    kernels = {name for thing in things if type(thing) is popxl.Session for name in inspect.kernels_used(thing)}
    programs = [thing for thing in things if type(thing) is Executable and thing._session.is_done]
    return {"kernels": sorted(kernels), **(counts(programs[0]) if len(programs) == 1 else {})}


def _burst(step):
    """The median of a few steps in a row, since that is how steps are taken."""
    # Freeing what the last turn built is no part of this one.
    gc.collect()
    times = []
    while sum(times) < _BURST_SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) > 1 :])


def _serve(pipe, contender, device, cache):
    start = time.perf_counter()
    os.environ.update(TORCHINDUCTOR_CACHE_DIR=cache, XDG_CACHE_HOME=cache)
    for name in ("POPXL_CACHE_DIR", "PAG_IPU_CACHE"):
        os.environ.pop(name, None)
    module, function = contender.builder.split(".")
    with _our_settings(contender, device) if contender.is_ours else contextlib.nullcontext():
        build = getattr(importlib.import_module(f"workloads.{module}"), function)
        step = build(contender.factor, **dict(contender.options))
        built = time.perf_counter()
        results = [step()]
        cold, first = time.perf_counter() - start, time.perf_counter() - built
        results += [step() for _ in range(CHECKED_STEPS - 1)]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send(
            (results, {"cold": cold, "memory": peak, "first": first, **(_our_program() if contender.is_ours else {})})
        )
        while pipe.recv():
            pipe.send(_burst(step))


@contextlib.contextmanager
def started(contender, device):
    """Gives the first steps' results, what was measured on the way, and a function that times a step."""
    with tempfile.TemporaryDirectory() as cache:
        if contender.is_warm:
            with _process(contender, device, cache):
                pass
        with _process(contender, device, cache) as running:
            yield running


@contextlib.contextmanager
def _process(contender, device, cache):
    # On Linux, a spawned process starts with our own peak memory as its peak.
    context = multiprocessing.get_context("forkserver")
    pipe, far_end = context.Pipe()

    def time_step():
        pipe.send(True)
        return pipe.recv()

    process = context.Process(target=_serve, args=(far_end, contender, device, cache))
    process.start()
    far_end.close()
    try:
        yield (*pipe.recv(), time_step)
        pipe.send(False)
        process.join()
    except EOFError:
        raise RuntimeError(f"{contender.name} failed in {contender.builder}") from None
    finally:
        process.kill()
