"""What a rule is, and how its operands are prepared."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Collection, Mapping, Sequence

import optree
import torch

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.bindings import dtype_of


@dataclass(frozen=True)
class Rule:
    """`function` takes the op's arguments, with our tensors. It also serves the op's in-place form."""

    function: Callable[..., Any]
    # Cast the operands to the dtype of the "result", or to the one that torch would compare them in: "common".
    promotes: str | None = None
    # Whether `function` first takes torch's result, for its shape.
    sees_result: bool = False
    is_view: bool = False
    # The overloads that it serves, by default all.
    overloads: Collection[str] = ()
    # Which of the tensor arguments it may point at new values, although the op's schema does not say so.
    may_write: Callable[[Sequence[Any]], Sequence[int]] = lambda args: ()

    def accepts(self, func: Any) -> bool:
        return not self.overloads or func._overloadname in self.overloads

    def apply(self, their_args: Sequence[Any], results: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self.promotes is not None:
            theirs = torch.result_type(*their_args[:2]) if self.promotes == "common" else results.dtype
            args = optree.tree_map(lambda x: ops.cast(x, dtype_of(theirs)) if isinstance(x, Tensor) else x, args)
        return self.function(*[results] * self.sees_result, *args, **kwargs)


RULES: dict[str, Rule] = {}


def add(functions: Mapping[str, Callable[..., Any]], **traits: Any) -> None:
    """Each key is one name, or several with spaces between."""
    RULES.update({name: Rule(function, **traits) for names, function in functions.items() for name in names.split()})


def register_rule(op: Any, rule: Callable[..., Any]) -> None:
    """Have `rule` stand for an op of torch's, such as `"aten.lgamma"` or `torch.ops.mine.warp`, and its in-place form.

    It takes the op's arguments, with `pag_ipu` tensors in place of torch's, and returns what the op returns.
    """
    name = str(getattr(op, "overloadpacket", op)).replace("::", ".").split(".")[-1]
    RULES[name] = Rule(rule)
