"""Ops whose derivatives the user states: over raw PopXL calls, or in place of those of a function of our ops."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Mapping, Sequence

from pag_ipu.backend import current_ipu, ipu_of, popxl
from pag_ipu.control.tracing import split
from pag_ipu.control.vmap_interpreter import with_mapped_rules
from pag_ipu.core.lowering import bridged
from pag_ipu.core.origin import attributed, current_origin, op, placed
from pag_ipu.core.primitive import Call, Cotangent, Primitive, Tangent, or_zeros
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.unscaling import on_true_gradients_unless_linear
from pag_ipu.ops.creation import stop_gradient
from pag_ipu.ops.float32_sums import as_exact_as
from pag_ipu.ops.operands import as_tensor, is_tensor

Rule = Callable[..., Any]


class _Rules:
    """The user's rules, checked against the function's signature, behind the walks' conventions."""

    def __init__(self, forward: Callable[..., Any], vjps: Mapping[Any, Rule | None], jvp: Rule | None) -> None:
        self.name = getattr(forward, "__name__", type(forward).__name__)
        self.label = f"custom op {self.name}"
        if not isinstance(vjps, Mapping):
            raise TypeError(f"vjps must be a dict from the positions of inputs to rules, not {vjps!r}")
        self._vjps, self._jvp = dict(vjps), jvp
        positions = [position for key in vjps for position in _group(key)]
        for key, rule in [*vjps.items(), ("jvp", jvp)]:
            if rule is not None and not callable(rule):
                raise TypeError(f"the rule for {key} must be a function or None, not {rule!r}")
        for position in positions:
            if not isinstance(position, int) or position < 0:
                raise TypeError(f"a key of vjps is an input's position from 0, or a tuple of them, not {position!r}")
            if positions.count(position) > 1:
                raise ValueError(f"input {position} of {self.name} has more than one rule; groups must be disjoint")
        fewest, most = _positional_counts(forward)
        self.count = max([fewest, *[position + 1 for position in positions]])
        if most is not None and self.count > most:
            raise ValueError(f"vjps has a rule for input {self.count - 1}, but {self.name} takes {most} inputs")
        missing = sorted(set(range(self.count)) - set(positions))
        if missing:
            raise ValueError(
                f"vjps has no rule for input {', '.join(map(str, missing))} of {self.name}; give each a rule, or None "
                "for no gradient, and make static arguments keyword-only"
            )
        self.constant = frozenset(position for key in vjps if vjps[key] is None for position in _group(key))

    def inputs(self, arguments: Sequence[Any]) -> list[Tensor]:
        if len(arguments) != self.count:
            raise TypeError(f"got {len(arguments)} inputs, but has rules for {self.count}; pass static ones by keyword")
        return list(map(as_tensor, arguments))

    def vjp(self, call: Call, gradients: Sequence[Tangent], needed: Sequence[bool]) -> list[Cotangent]:
        seeds = [or_zeros(g, output) for g, output in zip(gradients, call.outputs)]
        return list(on_true_gradients_unless_linear(lambda seeds: self._pulled_back(call, seeds, needed), seeds))

    def _pulled_back(self, call: Call, seeds: Sequence[Tensor], needed: Sequence[bool]) -> list[Cotangent]:
        inputs = call.inputs[: self.count]
        parts: list[Cotangent] = [None] * len(call.inputs)
        for key, rule in self._vjps.items():
            if rule is not None and any(needed[position] for position in _group(key)):
                result = rule(
                    *[_packed(call, each) for each in (seeds, call.outputs)],
                    *map(as_tensor, inputs),
                    **call.params["static"],
                )
                results = (
                    _unpacked(f"the rule for inputs {key}", result, len(key)) if isinstance(key, tuple) else [result]
                )
                for position, part in zip(_group(key), results):
                    keep = part is None or isinstance(part, Rows) or not needed[position]
                    parts[position] = part if keep else as_tensor(part, inputs[position].dtype)
        return parts

    def jvp(self, call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
        if self._jvp is None:
            raise NotImplementedError(f"forward mode needs a jvp rule, and '{self.name}' has none; pass jvp=")
        inputs = call.inputs[: self.count]
        filled = tuple(as_tensor(or_zeros(tangent, x)) for tangent, x in zip(tangents, inputs))
        result = self._jvp(filled, _packed(call, call.outputs), *map(as_tensor, inputs), **call.params["static"])
        results = _unpacked("the jvp rule", result, len(call.outputs)) if call.params["several"][0] else [result]
        return [
            as_tensor(tangent, output.dtype) if tangent is not None and output.dtype.is_floating_point else None
            for tangent, output in zip(results, call.outputs)
        ]


def _group(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _positional_counts(function: Callable[..., Any]) -> tuple[int, int | None]:
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    unbounded = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in positional), None if unbounded else len(positional)


def _packed(call: Call, tensors: Sequence[Tensor]) -> Any:
    """Fresh handles, as a tuple if the function returned one."""
    handles = tuple(map(as_tensor, tensors))
    return handles if call.params["several"][0] else handles[0]


def _unpacked(what: str, result: Any, count: int) -> Sequence[Any]:
    if not isinstance(result, (tuple, list)) or len(result) != count:
        raise TypeError(f"{what} must return a tuple of {count}, but returned {result!r}")
    return result


def _outputs(result: Any, accepts: Callable[[Any], bool], kind: str) -> tuple[list[Any], bool]:
    several = isinstance(result, (tuple, list))
    outputs = list(result) if several else [result]
    if not outputs or not all(map(accepts, outputs)):
        raise TypeError(f"the function must return a {kind} or a flat tuple of them, but returned {result!r}")
    return outputs, several


def _named(function: Callable[..., Any], like: Callable[..., Any], name: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = like.__doc__
    return op(function)


def custom_op(forward: Callable[..., Any], vjps: Mapping[Any, Rule | None], jvp: Rule | None = None) -> Rule:
    """A differentiable op from `forward`, which takes and returns PopXL tensors. Rules take and return `Tensor`s.

    Keyword arguments are static, and reach `forward` and every rule. `forward` is called once to learn its results'
    types, and again for each graph that holds it. In a loop, branch or subgraph it must depend on its arguments alone.
    It gets copies of all but variables.

    Args:
        vjps: from an input's position to `rule(g, out, *inputs)`, or from a tuple of positions to a rule that returns
            a tuple, or from either to None for no gradient. Every input is in exactly one key. With several outputs,
            `g` and `out` are tuples, and an unused output's `g` is zeros. A rule that nobody needs is never called.
        jvp: `jvp(tangents, out, *inputs)`, for forward mode. `tangents` is a tuple with an entry for each input.
    """
    with attributed(current_origin("custom_op")):
        rules = _Rules(forward, vjps, jvp)

    def emit(*inputs: Any, static: dict[str, Any], several: list[bool], ipu: int) -> list[Any]:
        with placed(ipu), bridged():
            result = forward(*map(_private_copy, inputs), **static)
        outputs, several[0] = _outputs(result, lambda x: isinstance(x, popxl.Tensor), "PopXL tensor")
        return [popxl.ops.identity(x) if isinstance(x, popxl.tensor.Variable) else x for x in outputs]

    primitive = Primitive(
        rules.label,
        emit,
        rules.vjp,
        rules.jvp,
        constant_inputs=rules.constant,
        costly=True,
        users_rules=True,
        users_calls=True,
    )

    def apply(*arguments: Any, **static: Any) -> Any:
        several = [False]
        outputs = primitive(*rules.inputs(arguments), static=static, several=several, ipu=current_ipu())
        return outputs if several[0] else outputs[0]

    return _named(apply, forward, rules.name)


def _private_copy(x: Any) -> Any:
    # PopXL's `+=` and its other in-place ops would otherwise change a value that a backward pass may read.
    if isinstance(x, (popxl.tensor.Variable, popxl.tensor.Constant)):
        return x
    with placed(ipu_of(x)):
        return popxl.ops.identity(x)


def custom_vjp(fn: Callable[..., Any], vjps: Mapping[Any, Rule | None], jvp: Rule | None = None) -> Rule:
    """`fn`, which is written in our ops, with these rules in place of its own derivatives. They are as in `custom_op`.

    Whatever `fn` needs a gradient for must be one of its arguments; differentiating an outer tensor in it raises.
    """
    with attributed(current_origin("custom_vjp")):
        rules = _Rules(fn, vjps, jvp)

    def refusing_outer(rule: Callable[..., Any], wanted: Callable[[Any], bool]) -> Callable[..., Any]:
        def checked(call: Call, *arguments: Sequence[Any]) -> Any:
            if any(map(wanted, arguments[-1][rules.count :])):
                raise ValueError("it uses an outer tensor that is being differentiated; pass that as an argument")
            return rule(call, *arguments)

        return checked

    primitive = Primitive(
        rules.label,
        lambda *tensors, static, several: split(tensors, rules.count)[1],
        refusing_outer(rules.vjp, bool),
        refusing_outer(rules.jvp, lambda tangent: tangent is not None),
        constant_inputs=rules.constant,
        batch=with_mapped_rules,
        forwards=True,
        users_rules=True,
    )

    def apply(*arguments: Any, **static: Any) -> Any:
        inputs = rules.inputs(arguments)
        results, several = _outputs(fn(*map(stop_gradient, inputs), **static), is_tensor, "Tensor")
        outputs = primitive(*inputs, *map(as_tensor, results), static=static, several=[several])
        outputs = tuple(map(as_exact_as, outputs, results))
        return outputs if several else outputs[0]

    return _named(apply, fn, rules.name)
