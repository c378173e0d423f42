"""Calls, loops and branches."""

from __future__ import annotations

import operator
from collections import abc
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

from .. import dtypes
from .._program import Op, derived_name
from ..context import gcg
from ..errors import PublicOnly, refuse
from ..tensor import Tensor, TensorLike
from .utils import check_in_graph

if TYPE_CHECKING:
    from ..graph import Graph


class CallSiteInfo(PublicOnly):
    """Relates the tensors of a called graph to those of its caller."""

    # The SDK's loop op has two inputs of its own before the body's, and its body one output.
    _input_offset = 0
    _output_offset = 0

    def __init__(self, subgraph_op: Op) -> None:
        self._site = subgraph_op

    @property
    def called_graph(self) -> Any:
        return self._site.called_graphs[0]

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._site.inputs

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self._site.outputs

    def graph_to_parent_input_index(self, idx: int) -> int:
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        return idx - self._output_offset

    def parent_to_graph_output_index(self, idx: int) -> int:
        return idx + self._output_offset

    def parent_input(self, idx: int) -> Tensor:
        if idx < self._input_offset:
            raise IndexError(f"The inputs of a repeat are numbered from {self._input_offset}, as on the SDK.")
        return self._site.inputs[idx - self._input_offset]

    def parent_output(self, idx: int) -> Tensor:
        return self._site.outputs[idx]

    def _graph_inputs(self) -> list[Tensor | None]:
        """The graph input that each of the op's inputs is bound to."""
        return list(self._site.called_graphs[0]._inputs)

    def _position(self, parent_tensor: Tensor) -> int:
        if parent_tensor not in self._site.inputs:
            raise ValueError(f"Tensor {parent_tensor.name} is not an input of this call site.")
        return self._site.inputs.index(parent_tensor)

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """The caller's tensor for an input or output of the called graph."""
        pairs = list(zip(self._graph_inputs(), self._site.inputs))
        for graph in self._site.called_graphs:
            pairs += zip(graph._outputs, self._site.outputs)
        for inner, outer in pairs:
            if inner is graph_tensor:
                return outer
        raise ValueError(f"Tensor {graph_tensor.name} is not an input or output of the called graph.")

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        """The graph input that the caller's tensor is bound to."""
        inner = self._graph_inputs()[self._position(parent_tensor)]
        if inner is None:
            raise ValueError(f"Tensor {parent_tensor.name} is the condition, not an input of a branch.")
        return inner

    def set_parent_input_modified(self, parent_tensor: Tensor, infer_modified_regions: bool = False) -> None:
        """Pass an input by reference at this call site."""
        self._site.writes = tuple(sorted({*self._site.writes, self._position(parent_tensor)}))


class _RepeatSiteInfo(CallSiteInfo):
    _input_offset = 2
    _output_offset = 1

    def set_parent_input_modified(self, parent_tensor: Tensor, infer_modified_regions: bool = False) -> None:
        if self.parent_to_graph(parent_tensor) not in self.called_graph._by_ref_inputs:
            refuse("repeat", "the SDK would copy this input for each pass anyway. Make the body's input `by_ref`.")


class ConditionalSiteInfo(CallSiteInfo):
    """The op's inputs are the condition, those of the then branch, and those of the else branch."""

    @property
    def called_graph(self) -> tuple[Graph, ...]:
        return self._site.called_graphs

    def _graph_inputs(self) -> list[Tensor | None]:
        return [None, *(t for graph in self._site.called_graphs for t in graph._inputs)]

    def _input_indices(self, then_branch: bool) -> range:
        boundary = 1 + len(self._site.called_graphs[0]._inputs)
        return range(1, boundary) if then_branch else range(boundary, len(self._site.inputs))

    def graph_to_parent_input_index(self, idx: int, then_branch: bool = True) -> int:
        indices = self._input_indices(then_branch)
        return indices[_in_range(idx, range(len(indices)))]

    def parent_to_graph_input_index(self, idx: int) -> int:
        return self._input_indices(self.is_parent_index_in_then_branch(idx)).index(idx)

    def is_parent_index_in_then_branch(self, idx: int) -> bool:
        return _in_range(idx, range(1, len(self._site.inputs))) in self._input_indices(True)

    def graph_to_parent_output_index(self, idx: int, then_branch: bool = True) -> int:
        return _in_range(idx, range(len(self._site.outputs)))

    def parent_to_graph_output_index(self, idx: int, then_branch: bool = True) -> int:
        return _in_range(idx, range(len(self._site.outputs)))

    def set_parent_input_modified(self, parent_tensor: Tensor, infer_modified_regions: bool = True) -> None:
        raise NotImplementedError("A conditional cannot take inputs by reference.")


def _in_range(index: int, valid: range) -> int:
    if index not in valid:
        raise IndexError(f"The index {index} is not in {valid}.")
    return index


def _describe(t: Tensor) -> str:
    return f"{t.dtype.name} {t.shape}"


def _bind(
    name: str,
    graph: Graph,
    inputs: Iterable[Any] | None,
    inputs_dict: Mapping[Tensor, TensorLike] | None,
    role: str = "called",
) -> list[Tensor]:
    """The caller's tensor for each input of `graph`."""
    parent = gcg()
    if graph.ir is not parent.ir or graph is parent or graph is parent.main_graph:
        refuse(name, f"{graph} is not another subgraph of the current Ir.")
    if not inputs_dict and inputs is not None and _match(graph._inputs, inputs, parent):
        return list(inputs)
    positional: list[Any] = []
    for value in () if inputs is None else inputs:
        positional += value if isinstance(value, (list, tuple)) else _unpacked(value)
    if len(positional) > len(graph._inputs):
        raise ValueError(
            f"Too many inputs have been provided: {len(positional)} for the {len(graph._inputs)} of {graph}."
        )
    given = dict(zip(graph._inputs, positional))
    known = set(graph._inputs)
    for inner, value in (inputs_dict or {}).items():
        if not isinstance(inner, Tensor):
            raise TypeError(f"The keys of `inputs_dict` are input tensors of the graph, not {type(inner)}.")
        if inner not in known:
            raise ValueError(f"The key {inner} is not in the {role} graph's inputs ({graph}).")
        if inner in given:
            raise ValueError(f"Graph input tensor is specified twice, by position and in `inputs_dict`: {inner}.")
        given[inner] = value
    for value in given.values():
        if isinstance(value, Tensor) and value._graph is not parent:
            raise ValueError(f"The input {value} is not in the parent graph, {parent}.")
    missing = [t.id for t in graph._inputs if t not in given]
    if missing:
        raise ValueError(f"Not enough inputs have been provided for the {role} graph, {graph}. Missing: {missing}.")

    bound = []
    for inner in graph._inputs:
        try:
            outer = inner._ensure_tensor(given[inner])
        except ValueError as error:
            raise TypeError(f"{given[inner]!r} could not be coerced into a tensor for {inner}.") from error
        if outer.shape != inner.shape or outer.dtype is not inner.dtype:
            refuse(name, f"the input {inner.id} is {_describe(inner)}, but it was given {_describe(outer)}.")
        bound.append(outer)
    return bound


def _match(wanted: Sequence[Tensor], given: Any, parent: Graph) -> bool:
    """The usual call, with the right tensors in order. A long pipeline makes thousands."""
    return (
        type(given) is tuple
        and len(given) == len(wanted)
        and all(
            type(x) is Tensor and x._graph is parent and x._shape == t._shape and x._dtype is t._dtype
            for t, x in zip(wanted, given)
        )
    )


def _unpacked(value: Any) -> list[Any]:
    return list(value) if isinstance(value, abc.Iterable) and not isinstance(value, str) else [value]


def _connect(op: Op, graph: Graph, bound: Sequence[Tensor]) -> None:
    for inner, outer in zip(graph._inputs, bound):
        if inner._ipu is None:
            op.read(outer, op.ipu if outer._ipu is None else None, op.tile_set)
            inner._suggest_place(outer._ipu, outer._tile_set)
        else:
            op.read(outer, inner._ipu, inner._tile_set)


def _add_outputs(op: Op, graph: Graph) -> None:
    for inner in graph._outputs:
        outer = op.output_like(inner, derived_name(inner, ""))
        if inner._ipu is not None:
            outer._ipu, outer._tile_set = inner._ipu, inner._tile_set


def _by_ref_positions(graph: Graph) -> tuple[int, ...]:
    return tuple(i for i, t in enumerate(graph._inputs) if t in graph._by_ref_inputs)


def call(graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, TensorLike] | None = None) -> tuple[Tensor, ...]:
    """Run `graph` on `inputs`, which are copied unless the graph takes them by reference."""
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: Mapping[Tensor, TensorLike] | None = None, check_inputs: bool = True
) -> CallSiteInfo:
    bound = _bind("call", graph, inputs, inputs_dict)
    op = Op("call", [], {"graphs": (graph,)}, writes=_by_ref_positions(graph))
    _connect(op, graph, bound)
    _add_outputs(op, graph)
    return CallSiteInfo(op)


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: Mapping[Tensor, Tensor] | None = None
) -> tuple[Tensor, ...]:
    """Run `graph` `repeat_count` times, feeding output `i` to input `i`, and return the last outputs."""
    return repeat_with_info(graph, repeat_count, *inputs, inputs_dict=inputs_dict).outputs


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Mapping[Tensor, Tensor] | None = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    count = operator.index(repeat_count)
    if count < 0:
        raise ValueError(f"Repeat count must be >= 0, not {count}.")
    if len(graph._outputs) > len(graph._inputs):
        raise ValueError(
            f"To repeat the subgraph {graph.id}, each of its {len(graph._outputs)} outputs needs an input to feed, "
            f"and it has {len(graph._inputs)}."
        )
    bound = _bind("repeat", graph, inputs, inputs_dict)
    if len(set(bound)) < len(bound):
        refuse("repeat", "one tensor is passed twice, which the SDK cannot build. Copy it with `ops.identity`.")
    if len(set(graph._outputs)) < len(graph._outputs):
        refuse("repeat", "the body returns one tensor twice, which the SDK cannot build. Copy it with `ops.identity`.")
    problem = None
    for i, (before, after) in enumerate(zip(graph._inputs, graph._outputs)):
        if _describe(before) != _describe(after):
            problem = f"output {i} is {_describe(after)}, but it feeds an input that is {_describe(before)}."
    op = Op("repeat", [], {"graphs": (graph,), "count": count}, writes=_by_ref_positions(graph), problem=problem)
    _connect(op, graph, bound)
    _add_outputs(op, graph)
    return _RepeatSiteInfo(op)


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Tensor] | None = None,
    else_inputs_dict: Mapping[Tensor, Tensor] | None = None,
) -> tuple[Tensor, ...]:
    """Run one of two graphs, chosen by a one-element bool tensor."""
    info = conditional_with_info(
        cond, then_branch, else_branch, then_inputs, else_inputs, then_inputs_dict, else_inputs_dict
    )
    return info.outputs


def conditional_with_info(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Iterable[Any] | None = None,
    else_inputs: Iterable[Any] | None = None,
    then_inputs_dict: Mapping[Tensor, Tensor] | None = None,
    else_inputs_dict: Mapping[Tensor, Tensor] | None = None,
    check_inputs: bool = True,
) -> ConditionalSiteInfo:
    check_in_graph(gcg(), cond=cond)
    then_bound = _bind("conditional", then_branch, then_inputs, then_inputs_dict, "then_branch")
    else_bound = _bind("conditional", else_branch, else_inputs, else_inputs_dict, "else_branch")
    then_types = [_describe(t) for t in then_branch._outputs]
    else_types = [_describe(t) for t in else_branch._outputs]
    if len(then_types) != len(else_types):
        raise ValueError(f"The branches must have the same number of outputs, not {then_types} and {else_types}.")
    if then_branch._by_ref_inputs or else_branch._by_ref_inputs:
        raise NotImplementedError("A conditional cannot take inputs by reference (TensorByRef).")
    problem = None
    if then_types != else_types:
        problem = f"the branches return different types, {then_types} and {else_types}."
    elif cond.nelms != 1 or cond.dtype is not dtypes.bool:
        problem = f"the condition must be one bool, not {_describe(cond)}."
    op = Op("conditional", [cond], {"graphs": (then_branch, else_branch)}, problem=problem)
    # Unlike a call, this op does not look inside its graphs to place a tensor.
    for outer in (*then_bound, *else_bound):
        op.read(outer, op.ipu, op.tile_set)
    for inner in then_branch._outputs:
        op.output_like(inner, derived_name(inner, ""))
    return ConditionalSiteInfo(op)
