"""What a rule is, how its operands are prepared, and what serves an op that has none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Collection, Mapping, Sequence

import optree
import torch
from torch._decomp import decomposition_table

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.poptorch.recording import dtype_of


@dataclass(frozen=True)
class Rule:
    """`function` takes the op's arguments, with our tensors. It also serves an in-place form with no rule.

    Results need only broadcast or reshape to torch's, and are cast. One that few callers read may be left as a
    function of no arguments, which is called if it is needed.
    """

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
    # Whether scalar tensors arrive with one axis, since torch lets an op along an axis take them so.
    lifts_scalars: bool = False
    # A user's rule, which a bare name finds in any library of ops.
    registered: bool = False
    # Stands in for `apply` when an operand or a result is complex.
    on_complex: Callable[..., Any] | None = None

    def accepts(self, func: Any) -> bool:
        return not self.overloads or func._overloadname in self.overloads

    def apply(self, their_args: Sequence[Any], results: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        theirs = optree.tree_leaves(results)
        if any(isinstance(t, torch.Tensor) and t.is_complex() for t in optree.tree_leaves((their_args, results))):
            if self.on_complex is None:
                raise NotImplementedError("it is not supported for complex tensors; use torch.view_as_real first")
            return self.on_complex(their_args, results, args, kwargs)
        if theirs and not any(t.numel() for t in theirs):
            return [ops.zeros(tuple(t.shape), dtype_of(t.dtype)) for t in theirs]
        if self.promotes is not None:
            dtype = dtype_of(torch.result_type(*their_args[:2]) if self.promotes == "common" else theirs[0].dtype)
            args = _each_tensor(lambda x: ops.cast(x, dtype), args)
        if self.lifts_scalars:
            args = _each_tensor(lambda x: x if x.ndim else x.reshape(1), args)
        return self.function(*[results] * self.sees_result, *args, **kwargs)


def _each_tensor(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return optree.tree_map(lambda x: function(x) if isinstance(x, Tensor) else x, tree)


# ATen's ops go by their bare names, and others by "library.name".
RULES: dict[str, Rule] = {}
REFUSALS: dict[str, str] = {}


def add(functions: Mapping[str, Callable[..., Any]], **traits: Any) -> None:
    """Each key is one name, or several with spaces between."""
    RULES.update({name: Rule(function, **traits) for names, function in functions.items() for name in names.split()})


def rule_for(func: Any, name: str) -> Rule | None:
    """The rule for an op of torch's, whose name without any mark of being in place is `name`."""
    library, own_name = func._schema.name.split("::")
    for key in (f"{library}.{own_name}", f"{library}.{name}", own_name, name):
        rule = RULES.get(key)
        if rule is not None and (library == "aten" or "." in key or rule.registered):
            return rule if rule.accepts(func) else None
    return None


def refusal(name: str) -> str | None:
    """Why an ATen op cannot be had, if that is known and the user has given it no rule."""
    return None if RULES.get(name) else REFUSALS.get(name)


def decompositions(func: Any) -> list[Callable[..., Any]]:
    """Torch's own ways to write an op in others, the best first. One that does not apply gives `NotImplemented`."""
    found = [func.decompose, decomposition_table.get(func), getattr(func, "prim_impl", None)]
    return [decomposition for decomposition in found if decomposition is not None]


def register_rule(op: Any, rule: Callable[..., Any]) -> None:
    """Have `rule` stand for an op of torch's, such as `"aten.lgamma"` or `torch.ops.mine.warp`, and its in-place form.

    It takes the op's arguments, with `pag_ipu` tensors in place of torch's, and returns what the op returns.
    """
    *path, name = str(getattr(op, "overloadpacket", op)).replace("::", ".").split(".")
    RULES[name if path[-1:] in ([], ["aten"]) else f"{path[-1]}.{name}"] = Rule(rule, registered=not path)
