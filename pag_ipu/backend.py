"""Picks the PopXL that everything else builds on: the Poplar SDK's, or the built-in emulator."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import importlib.util
import os
import sys
import threading
import warnings
import zlib
from typing import Any, Iterable, Iterator

import numpy as np

from pag_ipu import poprun

_EMULATOR = "pag_ipu.emulator.popxl"


def _import_with_ops(name: str) -> Any:
    importlib.import_module(f"{name}.ops")
    return importlib.import_module(name)


def _choose() -> Any:
    wanted = os.environ.get("PAG_IPU_BACKEND", "")
    if wanted not in ("", "sdk", "emulator"):
        raise ImportError(f"PAG_IPU_BACKEND is {wanted!r}; it must be 'sdk' or 'emulator'")
    if wanted != "emulator" and ("popxl" in sys.modules or importlib.util.find_spec("popxl")):
        # On a Pod, the RDMA driver otherwise hangs when the process forks, as a DataLoader's workers do.
        os.environ.setdefault("RDMAV_FORK_SAFE", "1")
        try:
            found = _import_with_ops("popxl")
        except Exception as error:  # The SDK reports a missing dependency as a RuntimeError.
            raise ImportError(
                f"a Poplar SDK is on the path but popxl does not import ({error}); "
                "repair it, or set PAG_IPU_BACKEND=emulator"
            ) from error
        if wanted == "sdk" and found.__name__ == _EMULATOR:
            raise ImportError("PAG_IPU_BACKEND=sdk, but under `pag-ipu run` popxl is the emulator")
        return found
    if wanted == "sdk":
        raise ImportError("PAG_IPU_BACKEND=sdk, but popxl was not found; source the Poplar SDK's enable script")
    return _import_with_ops(_EMULATOR)


popxl: Any = _choose()
NAME: str = "emulator" if popxl.__name__ == _EMULATOR else "sdk"
_UNDEFINED_VALUE = importlib.import_module(f"{popxl.__name__}.errors").UndefinedValue
# The SDK has one current graph for the whole process, so there threads take turns to build. The emulator has one each.
graph_context_lock: Any = threading.RLock() if NAME == "sdk" else contextlib.nullcontext()


@contextlib.contextmanager
def outside_graphs() -> Iterator[None]:
    """Set aside the graph that is being built, since PopXL lets no other `Ir` be entered inside it."""
    context = importlib.import_module(f"{popxl.__name__}.context").get_current_context()
    saved = dict(vars(context))
    context._reset()
    try:
        yield
    finally:
        vars(context).update(saved)


def describe(device: str | None) -> str:
    """What runs a program, in words that cannot be mistaken."""
    if NAME == "emulator":
        return "the built-in PopXL emulator, compiled by XLA (not an IPU, and not the Poplar SDK)"
    on_hardware = (device or default_device()) == "ipu_hw"
    return f"the Poplar SDK, on {'IPU hardware' if on_hardware else 'its IPU Model (not hardware)'}"


def default_device() -> str:
    """With the SDK, IPUs if the machine has any. Its IPU Model is no stand-in for one, so that comes with a notice."""
    if NAME == "emulator":
        return "ipu_model"
    popart = sys.modules.get("popart")
    if popart is not None and popart.DeviceManager().enumerateDevices(numIpus=1):
        return "ipu_hw"
    warnings.warn(
        "no IPU was found, so this runs on the SDK's IPU Model, which has 4 tiles (2.5 MB) and whose random numbers "
        "ignore the seed; pass device='ipu_model' if that is meant, or set PAG_IPU_BACKEND=emulator",
        stacklevel=1,
    )
    return "ipu_model"


def ipu_version(count: int = 1) -> int:
    """The architecture of the IPUs, as 2 or 21, if the machine has a device of `count` of them, and otherwise 0."""
    if NAME == "emulator":
        most = popxl._settings.count_ipus()
        return 2 * (popxl._settings.emulate_hardware and (most is None or count <= most))
    devices = importlib.import_module("popart").DeviceManager().enumerateDevices(numIpus=count)
    return int(devices[0].ipuVersion[len("ipu") :]) if devices else 0


def warn_if_seed_is_ignored(device: Any) -> None:
    if NAME == "sdk" and device in ("ipu_model", "cpu"):
        warnings.warn(f"the SDK's {device!r} ignores seeds, so every run draws the same random numbers", stacklevel=1)


def require_device(device: str | None) -> None:
    """For commands, which say so before they start if a device cannot be had."""
    if NAME == "emulator" and device == "ipu_hw":
        raise ValueError("--device ipu_hw needs the Poplar SDK, and this is the emulator")
    if NAME == "emulator" and importlib.util.find_spec("jax") is None:
        raise ValueError("the Poplar SDK was not found, and the emulator needs JAX, and so Python 3.11 or later")


def ipu_of(tensor: Any) -> int | None:
    """The IPU that holds a PopXL tensor; None for a constant, variable or input that no op has placed yet."""
    try:
        return tensor.ipu
    except _UNDEFINED_VALUE:
        return None


def autodiff(graph: Any) -> Any:
    """PopXL's own, from a package that the SDK's `import popxl` leaves out."""
    return importlib.import_module(f"{popxl.__name__}.transforms").autodiff(graph)


def merge_exchange() -> Any:
    return importlib.import_module(f"{popxl.__name__}.transforms").merge_exchange()


def current_ipu() -> int:
    """The IPU on which the next op would be made."""
    return popxl.context.get_current_context().ipu_id or 0


def allow_conditionals(ir: Any) -> None:
    """Turn off the SDK option that every one of PopXL's own tests of `conditional` turns off."""
    if NAME == "sdk":
        ir._pb_ir.getSessionOptions().aliasZeroCopy = False


def nan_on_overflow(ir: Any) -> None:
    """Have a float16 overflow give NaN. An IPU otherwise clips it to 65504, which nothing downstream can tell."""
    if NAME == "sdk":
        ir._pb_ir.getSessionOptions().engineOptions["debug.nanOverflowMode"] = "true"
    else:
        ir._nan_on_overflow = True


def round_stochastically(ir: Any, seed: int) -> None:
    """Call it before any op. PopXL cannot seed an IPU's rounding in a run, so there `seed` starts it, once."""
    if NAME == "sdk":
        options = ir._pb_ir.getSessionOptions()
        options.enableStochasticRounding = True
        options.engineOptions["prng.seed"] = str(seed % 2**31)


def seed_rounding(seed: Any) -> None:
    """On the emulator, round the ops that follow by a PopXL seed of the run."""
    if NAME == "emulator":
        popxl.ops._random._round_stochastically(seed)


# Whether sessions can hold the same device arrays, through the four functions below. The SDK's share nothing.
SHARES_ARRAYS = NAME == "emulator"


def share(session: Any, place: Any, value: Iterable[Any]) -> Iterable[Any]:
    """Give a variable or remote buffer each replica's value. It returns the device's array, to be shared."""
    return session._hold(place, value)


def shared(session: Any, place: Any) -> Iterable[Any] | None:
    """The device's array now, or None if the program has no use for it."""
    return session._held(place)


def attach_shared(session: Any, attachment: contextlib.ExitStack) -> None:
    session._enter_and_forget()
    attachment.push(session)


def release(session: Any) -> None:
    session._executable.release()


def process_index() -> int:
    """Among those of `pag-ipu run --processes`, or on the SDK of `poprun`."""
    if NAME == "emulator":
        return popxl._settings.rank
    return poprun.popdist().getInstanceIndex() if poprun.popdist() else 0


def count_processes() -> int:
    if NAME == "emulator":
        return popxl._settings.processes
    return poprun.popdist().getNumInstances() if poprun.popdist() else 1


def knows_instances() -> bool:
    """Whether the program is written for PopDist, and so expects each process to have its own share of the data."""
    return _spreading.get() != "alone" and (NAME == "sdk" or popxl._settings.knows_instances)


def is_writer() -> bool:
    """Whether this process writes the files of a run. Of several, only the first does."""
    return process_index() == 0


def from_each(array: np.ndarray) -> np.ndarray:
    """Every process's array, on a new first axis. All must call it, with one shape and dtype."""
    if count_processes() == 1:
        return array[np.newaxis]
    if NAME == "sdk":
        return np.stack(poprun.world().allgather(array))
    from pag_ipu.emulator.xla import hosts

    return hosts.from_each(array)


def from_first(array: np.ndarray) -> np.ndarray:
    """The first process's array. It travels only if another's differs."""
    checksums = from_each(np.array(zlib.crc32(array.tobytes()), np.uint32))
    return array if len(set(checksums)) == 1 else from_each(array)[0, ...]


def wait_for_writer() -> None:
    """Return once every process of the run has called this, so that all see what the writer wrote before."""
    from_each(np.zeros(()))


_spreading = contextvars.ContextVar("spreading", default="alike")


@contextlib.contextmanager
def spreading(how: str) -> Iterator[None]:
    """How the programs that are made in this block use several processes.

    By default, "alike", the replicas are spread over them, and all have the same batch. With "own", each feeds its
    replicas from its own arrays. With "alone", all the replicas are this process's.
    """
    token = _spreading.set(how)
    try:
        yield
    finally:
        _spreading.reset(token)


def new_ir(replicas: int) -> Any:
    """A `popxl.Ir` of that many replicas in all, over the processes of the run. Give it to `new_session`."""
    how = _spreading.get() if replicas > 1 and count_processes() > 1 else "alone"
    is_popdist = NAME == "sdk" and how != "alone"
    if is_popdist and replicas != poprun.popdist().getNumTotalReplicas():
        raise ValueError(
            f"this program has {replicas} replicas, but poprun was given --num-replicas "
            f"{poprun.popdist().getNumTotalReplicas()}; they must be equal"
        )
    ir = popxl.Ir(replication="popdist" if is_popdist else replicas)
    ir._spreading, ir._orders_all_calls = how, True
    return ir


def run_unevenly(session: Any, inputs: Any) -> Any:
    """`session.run`, where some streams move less often than others, and so fill only the start of their arrays."""
    outputs = session.create_host_outputs()
    session.run_with_outputs(inputs, outputs)
    return outputs


def new_session(ir: Any, device: Any) -> Any:
    """A session whose streams and variables are those of all the replicas. Leaving it downloads nothing."""
    if NAME == "emulator" or ir._spreading == "alone":
        return popxl.Session(ir, device, weights_to_host_on_exit=False)
    poprun.world()
    return poprun.Session(popxl.Session(ir, device, weights_to_host_on_exit=False), ir._spreading == "alike")
