"""`pag.export_onnx`. The `onnx` package is imported only when it is called."""

from __future__ import annotations

import os
from typing import Any, Callable, Sequence

from pag_ipu.backend import popxl
from pag_ipu.control.tracing import trace
from pag_ipu.core import trees
from pag_ipu.core.origin import attributed, current_origin, entry_point
from pag_ipu.core.record import Spec, record_of
from pag_ipu.core.scope import Scope
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.operands import as_dtype, device_array
from pag_ipu.runtime.parameters import leaf_names


@entry_point
def export_onnx(fn: Callable[..., Any], args: Sequence[Any], path: str | os.PathLike[str]) -> None:
    """Write `fn`, for arguments of the shapes and dtypes of `args`, as an ONNX model. It needs the `onnx` package.

    The model's inputs are the leaves of `args`, named `input.0`, `input.1.weight` and so on, and its outputs are
    likewise `output`, `output.0`. Arrays that `fn` closes over are stored in it. Dropout is off.
    """
    from pag_ipu.runtime.export.model import save

    if not isinstance(args, (tuple, list)):
        raise TypeError("export_onnx: args must be a tuple, with one entry for each argument")
    leaves, structure = trees.split(tuple(args))
    results: list[trees.Structure] = []

    def flat(inputs: list[Tensor]) -> list[Tensor]:
        with attributed(None):
            outputs, result_structure = trees.flatten(fn(*structure.unflatten(inputs)))
        results.append(result_structure)
        return outputs

    no_replicas = "it works across replicas, and has no ONNX form"
    with Scope(record_of(popxl.Ir().main_graph), training=False, no_replicas=no_replicas).entered():
        with attributed(current_origin("export_onnx")):
            specs = [Spec(array.shape, as_dtype(array.dtype), 0) for array in map(device_array, leaves)]
            body = trace(flat, specs)
            if not body.results:
                raise ValueError("the function returns no tensor")
        save(body.program, _names("input", structure), _names("output", results[0]), path)


def _names(kind: str, structure: trees.Structure) -> list[str]:
    return [f"{kind}.{name}" if name else kind for name in leaf_names(structure)]
