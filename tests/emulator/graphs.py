"""Builds and runs small raw PopXL programs on the emulator."""

import numpy as np

from pag_ipu.emulator import popxl

ops = popxl.ops


def load(array, leading=0):
    """A stream for `array` without its first `leading` axes, and the tensor loaded from it."""
    stream = popxl.h2d_stream(array.shape[leading:], popxl.dtype.as_dtype(array))
    return stream, ops.host_load(stream)


def store(t):
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def build(function, *arrays, replicas=1):
    """The Ir that stores what `function` returns, its inputs, and its output streams."""
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph, popxl.in_sequence():
        loaded = [load(array, replicas > 1) for array in arrays]
        results = function(*(t for _, t in loaded))
        outputs = [store(t) for t in ([results] if isinstance(results, popxl.Tensor) else results or [])]
    return ir, {stream: array for (stream, _), array in zip(loaded, arrays)}, outputs


def run(function, *arrays, replicas=1):
    """What `function` returns for `arrays`: one array, or a list of several."""
    ir, inputs, outputs = build(function, *arrays, replicas=replicas)
    with popxl.Session(ir, "ipu_model") as session:
        results = session.run(inputs)
    values = [results[stream] for stream in outputs]
    return values[0] if len(values) == 1 else values


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)
