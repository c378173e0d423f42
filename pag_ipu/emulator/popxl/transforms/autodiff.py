"""PopXL's own differentiation, which the emulator leaves out."""

from __future__ import annotations

from enum import Enum
from typing import Any, Iterable, Mapping, NoReturn

from ..errors import left_out
from ..graph import Graph
from ..tensor import Tensor


def _refuse() -> NoReturn:
    left_out("transforms.autodiff. Differentiate with the tape instead: see pag_ipu.Tape")


class ExpectedConnectionType(Enum):
    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


class ExpectedConnection:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse()


class GradGraphInfo:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse()


def autodiff(
    graph: Graph,
    grads_provided: Iterable[Tensor] | None = None,
    grads_required: Iterable[Tensor] | None = None,
    called_graphs_grad_info: Mapping[Graph, GradGraphInfo] | None = None,
    return_all_grad_graphs: bool = False,
) -> NoReturn:
    _refuse()
