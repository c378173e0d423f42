"""Differentiates raw PopXL functions with `transforms.autodiff`, many in one program."""

import numpy as np

from pag_ipu.emulator import popxl
from tests.emulator.graphs import run

ops = popxl.ops
autodiff = popxl.transforms.autodiff


def graph_of(function, *tensors):
    return popxl.gir().create_graph(function, *tensors)


def weights_like(shape, place=0):
    """The gradient given to an output: exact in float16, and different at every element."""
    return (np.random.default_rng(place).integers(1, 64, shape) / 32 - 0.25).astype(np.float32)


def gradients(function, *inputs, **options):
    """Emit the outputs of `function`, and the gradients of its float inputs for `weights_like` on its float outputs."""
    graph = graph_of(function, *inputs)
    call = ops.call_with_info(graph, *inputs)
    outputs = call.outputs
    provided, required = ([t for t in ends if t.dtype.is_floating_point] for ends in (graph.outputs, graph.inputs))
    info = autodiff(graph, provided, required, **options)
    seeds = [popxl.constant(weights_like(t.shape, place), t.dtype) for place, t in enumerate(provided)]
    return outputs, ops.call(info.graph, *seeds, inputs_dict=info.inputs_dict(call))


def run_all(cases):
    """For each name, the outputs and gradients of its `(function, arrays)`."""
    counts = {}

    def program(*loaded):
        results, remaining = [], iter(loaded)
        for name, (function, arrays) in cases.items():
            outputs, grads = gradients(function, *[next(remaining) for _ in arrays])
            counts[name] = len(outputs), len(grads)
            results += [*outputs, *grads]
        return results

    values = iter(run(program, *[array for _, arrays in cases.values() for array in arrays]))
    return {name: [[next(values) for _ in range(count)] for count in counts[name]] for name in cases}
