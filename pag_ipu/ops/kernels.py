"""The layer's side of the kernel seam: costly composites as PopXL subgraphs with reserved names.

An IPU runs such a subgraph as it stands, with one copy of its code however often it is called. The emulator may run
a tuned kernel in its place.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

from pag_ipu.backend import popxl
from pag_ipu.core.linearize import Linearisation
from pag_ipu.core.lowering import as_list, inputs_like, lowering_of, may_use_views, once, tensor_of
from pag_ipu.core.origin import restoring
from pag_ipu.core.primitive import Call, Cotangent, Primitive, Tangent
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import as_composite
from pag_ipu.ops.operands import as_tensor
from pag_ipu.ops.placement import current_ipu


def _spelled(option: Any) -> str:
    if isinstance(option, popxl.dtype):
        return option.name
    return "".join(f"{number}_" for number in option) if isinstance(option, tuple) else str(option)


def kernel(name: str, body: Callable[..., Any]) -> Callable[..., Any]:
    """An `emit` that calls the raw PopXL `body(*tensors, **options)` as the subgraph `pag_kernel_<name>.<options>`.

    The options are numbers, tuples of ints, bools, dtypes or words, and are spelled `key=value,key=value`. The
    result is a tensor, or a tuple if the body gives a sequence.
    """

    def emit(*tensors: Any, **options: Any) -> Any:
        ir = popxl.gcg().ir
        spelled = ",".join(f"{key}={_spelled(value)}" for key, value in sorted(options.items()))
        title = f"pag_kernel_{name}.{spelled}" if options else f"pag_kernel_{name}"
        # A subgraph's ops stay on the IPU on which they were made.
        key = (title, current_ipu(), *[(t.shape, t.dtype.name) for t in tensors])

        def built() -> tuple[Any, bool]:
            with restoring(ir.create_empty_graph(title)):
                lowering_of(popxl.gcg()).writes_nothing = may_use_views()
                results = body(*inputs_like(tensors), **options)
                for result in as_list(results):
                    popxl.graph_output(result)
                return popxl.gcg(), isinstance(results, (tuple, list))

        graph, several = once(key, built)
        outputs = popxl.ops.call(graph, *tensors)
        return tuple(outputs) if several else outputs[0]

    return emit


def rules_of(composite: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The `vjp` and `jvp` of a primitive that computes `composite(*tensors, **params)`. They run it again."""

    def linearised(call: Call, tracked: Sequence[bool], saves: bool) -> Linearisation:
        return Linearisation(lambda inputs: as_list(composite(*inputs, **call.params)), call.inputs, tracked, saves)

    def vjp(call: Call, gradients: Sequence[Tangent], needed: Sequence[bool]) -> list[Cotangent]:
        return linearised(call, needed, saves=True).pull_back(gradients)

    def jvp(call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
        return linearised(call, [tangent is not None for tangent in tangents], saves=False).push_forward(tangents)

    return vjp, jvp


def fused(
    name: str, composite: Callable[..., Any], backward: Callable[..., Sequence[Tangent]] | None = None, **traits: Any
) -> Primitive:
    """A kernel whose body, and so whose every derivative, is `composite(*tensors, **options)` in our own ops.

    `backward(call, g, needed)` is a shorter way to the inputs' gradients when only the first output has one. The
    other outputs are what it reads. They get gradients only at higher orders, which go through `composite`.
    """

    def body(*tensors: Any, **options: Any) -> Any:
        results = composite(*map(as_tensor, tensors), **options)
        return tensor_of(results._value) if isinstance(results, Tensor) else [tensor_of(x._value) for x in results]

    general_vjp, jvp = rules_of(composite)

    def vjp(call: Call, gradients: Sequence[Tangent], needed: Sequence[bool]) -> Sequence[Cotangent]:
        if backward is not None and all(g is None for g in gradients[1:]):
            return backward(call, gradients[0], needed)
        return general_vjp(call, gradients, needed)

    traits.setdefault("batch", as_composite)
    return Primitive(name, kernel(name, body), vjp, jvp, composite=composite, **traits)


def spell_wanted(needed: Sequence[bool]) -> str:
    """The option that says which of a kernel's results to compute, such as `"yny"`."""
    return "".join("y" if need else "n" for need in needed)


def spread(results: Sequence[Tensor], wanted: str) -> list[Tangent]:
    """The results that were `wanted` in their places, and None in the others."""
    remaining = iter(results)
    return [next(remaining) if letter == "y" else None for letter in wanted]
