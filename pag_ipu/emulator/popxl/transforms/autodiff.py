"""The interface of PopXL's own differentiation. Beyond a few gradient ops, the emulator is handed a differentiator."""

from __future__ import annotations

from enum import Enum
from typing import Any, Callable, Iterable, Mapping, Sequence

from ..errors import PublicOnly, left_out, refuse
from ..graph import Graph
from ..ops import CallSiteInfo
from ..tensor import Tensor
from . import _editing, _gradient_ops


class ExpectedConnectionType(Enum):
    """Whether a gradient graph's input or output is a forward tensor, or the gradient of one."""

    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection(PublicOnly):
    """What one input or output of a gradient graph stands for."""

    _tensor: Tensor
    _type: ExpectedConnectionType

    def __init__(self) -> None:
        raise TypeError("An ExpectedConnection cannot be constructed; `autodiff` makes them.")

    @classmethod
    def _create(cls, tensor: Tensor, type_: ExpectedConnectionType) -> ExpectedConnection:
        self = object.__new__(cls)
        self._tensor, self._type = tensor, type_
        return self

    @property
    def _is_value(self) -> bool:
        return self._type is ExpectedConnectionType.Fwd

    @property
    def fwd_tensor(self) -> Tensor:
        return self._tensor

    @property
    def connection_type(self) -> ExpectedConnectionType:
        return self._type

    def __repr__(self) -> str:
        return f"({self._type}, {self._tensor})"


class GradGraphInfo(PublicOnly):
    """A gradient graph. It takes the provided gradients and then forward tensors, and gives the required gradients."""

    _graph: Graph
    _forward_graph: Graph
    _provided: tuple[Tensor, ...]
    _expected_inputs: tuple[ExpectedConnection, ...]
    _expected_outputs: tuple[ExpectedConnection, ...]
    # For a callee, which gives whichever gradients it can, complete or not: the outputs that they start from.
    _roots: tuple[Tensor, ...]

    def __init__(self) -> None:
        raise TypeError("A GradGraphInfo cannot be constructed; `autodiff` makes them.")

    @classmethod
    def _create(
        cls,
        graph: Graph,
        forward_graph: Graph,
        provided: Sequence[Tensor],
        saved: Sequence[Tensor],
        required: Sequence[Tensor],
        roots: Sequence[Tensor],
    ) -> GradGraphInfo:
        connect = ExpectedConnection._create
        value, gradient = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad
        inputs = (*[connect(t, gradient) for t in provided], *[connect(t, value) for t in saved])
        self = cls._connected(graph, forward_graph, inputs, tuple(connect(t, gradient) for t in required))
        self._roots = tuple(roots)
        return self

    @classmethod
    def _connected(
        cls,
        graph: Graph,
        forward_graph: Graph,
        inputs: tuple[ExpectedConnection, ...],
        outputs: tuple[ExpectedConnection, ...],
    ) -> GradGraphInfo:
        graph._made_by_autodiff = True
        self = object.__new__(cls)
        self._graph, self._forward_graph, self._roots = graph, forward_graph, ()
        self._expected_inputs, self._expected_outputs = inputs, outputs
        self._provided = tuple(each.fwd_tensor for each in inputs if not each._is_value)
        return self

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def forward_graph(self) -> Graph:
        return self._forward_graph

    @property
    def expected_inputs(self) -> tuple[ExpectedConnection, ...]:
        return self._expected_inputs

    @property
    def expected_outputs(self) -> tuple[ExpectedConnection, ...]:
        return self._expected_outputs

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The forward tensor behind each input of the gradient graph."""
        return tuple(connection.fwd_tensor for connection in self._expected_inputs)

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        """The forward tensor behind each output of the gradient graph."""
        return tuple(connection.fwd_tensor for connection in self._expected_outputs)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """Bind the saved tensors to those of one forward call. The gradients are left to the caller."""
        if fwd_call_info.called_graph != self._forward_graph:
            raise TypeError("The called graph does not match the graph that was differentiated.")
        pairs = zip(self._graph.inputs, self._expected_inputs)
        return {inner: fwd_call_info.graph_to_parent(each.fwd_tensor) for inner, each in pairs if each._is_value}

    def fwd_graph_ins_to_grad_parent_outs(self, grad_call_info: CallSiteInfo) -> dict[Tensor, Tensor]:
        """The gradient that a call of the gradient graph gives for each tensor of the forward graph."""
        return dict(zip(self.outputs, map(grad_call_info.graph_to_parent, self._graph.outputs)))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> dict[Tensor, Tensor]:
        """The same, by the tensors that the forward call was given. One given twice keeps only its last gradient."""
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {fwd_call_info.graph_to_parent(t): gradient for t, gradient in gradients.items()}

    def __repr__(self) -> str:
        lines = ["GradGraphInfo[", f"  graph={self._graph.id}"]
        for role, connections in (("inputs", self._expected_inputs), ("outputs", self._expected_outputs)):
            lines += [f"  expected_{role}=[", *[f"    {connection}" for connection in connections], "  ]"]
        return "\n".join([*lines, "]"])


# `differentiate(graph, provided, required, infos)` adds to `infos` the graph and the callees that it lacks.
_differentiators: list[Callable[[Graph, list[Tensor], list[Tensor], dict[Graph, GradGraphInfo]], None]] = []


def _tensors_of(graph: Graph, role: str, given: Iterable[Tensor]) -> list[Tensor]:
    tensors = list(given)
    for t in tensors:
        if t not in graph:
            refuse("autodiff", f"`{role}` holds {t}, which is not a tensor of {graph}. Pass the graph's own tensors.")
    # A gradient that is required twice is two outputs.
    if role == "grads_provided" and len(set(tensors)) < len(tensors):
        refuse("autodiff", f"`{role}` holds {next(t for t in tensors if tensors.count(t) > 1)} twice.")
    return tensors


def _require_own_gradients(graph: Graph, infos: Mapping[Graph, GradGraphInfo]) -> None:
    for callee in [each for each in graph.called_graphs if each not in infos]:
        if callee._needs_own_gradient:
            # Programs match the SDK's words.
            refuse("autodiff", f"{callee} is marked as unsafe to autodiff; pass it in `called_graphs_grad_info`.")
        _require_own_gradients(callee, infos)


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> Any:
    """Make the graph that turns gradients of `grads_provided` into those of `grads_required`.

    They default to all the outputs and all the inputs. What the gradient graph reads is appended to the outputs of
    `graph`, and of the calls already made to it. Callees are differentiated too, unless `called_graphs_grad_info`
    has them.

    Returns:
        A `GradGraphInfo`, or with `return_all_grad_graphs` a dict of them by forward graph.
    """
    if graph.ir._compiled:
        refuse("autodiff", "this Ir already has a Session, so it can take no more graphs.")
    provided = _tensors_of(graph, "grads_provided", graph.outputs if grads_provided is None else grads_provided)
    required = _tensors_of(graph, "grads_required", graph.inputs if grads_required is None else grads_required)
    infos = dict(called_graphs_grad_info or {})
    for callee, info in infos.items():
        if info.forward_graph != callee:
            refuse("autodiff", f"`called_graphs_grad_info` gives {callee} the gradient graph of {info.forward_graph}.")
    _require_own_gradients(graph, infos)
    with _editing.plain_context():
        built = None if graph in infos else _gradient_ops.build(graph, provided, required)
    if built is not None:
        _editing.append_outputs(graph, [t for t in built.saved if t not in {*graph.inputs, *graph.outputs}])
        infos[graph] = GradGraphInfo._create(built.graph, graph, provided, built.saved, required, ())
    elif _differentiators:
        _differentiators[-1](graph, provided, required, infos)
    else:
        left_out("transforms.autodiff while pag_ipu is on the SDK. Set PAG_IPU_BACKEND=emulator")
    return infos if return_all_grad_graphs else infos[graph]
