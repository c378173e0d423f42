"""Ops whose derivatives the user states: over raw PopXL calls, or in place of those of a function of our ops."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, Callable, Mapping, Sequence

import numpy as np

from pag_ipu.backend import current_ipu, ipu_of, popxl
from pag_ipu.control.vmap_interpreter import with_mapped_rules
from pag_ipu.core import trees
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
        self._primitives: dict[tuple[int, ...], Primitive] = {}

    def inputs(self, arguments: Sequence[Any]) -> tuple[list[Tensor], trees.Structure]:
        if len(arguments) != self.count:
            raise TypeError(f"got {len(arguments)} inputs, but has rules for {self.count}; pass static ones by keyword")
        leaves, structure = trees.split(tuple(np.asarray(x) if _is_numbers(x) else x for x in arguments))
        return list(map(as_tensor, leaves)), structure

    def primitive(self, structure: trees.Structure, emit: Any, **traits: Any) -> Primitive:
        """The one that takes the leaves of such arguments. Its `form` is their structure, and that of the result."""
        places = _places(structure)
        sizes = tuple(map(len, places))
        if sizes not in self._primitives:
            without = [position for key, rule in self._vjps.items() if rule is None for position in _group(key)]
            constant = frozenset(place for position in without for place in places[position])
            self._primitives[sizes] = Primitive(
                self.label, emit, self.vjp, self.jvp, constant_inputs=constant, users_rules=True, **traits
            )
        return self._primitives[sizes]

    def vjp(self, call: Call, gradients: Sequence[Tangent], needed: Sequence[bool]) -> list[Cotangent]:
        _refuse_outer(call, needed)
        seeds = [or_zeros(g, output) for g, output in zip(gradients, call.outputs)]
        return list(on_true_gradients_unless_linear(lambda seeds: self._pulled_back(call, seeds, needed), seeds))

    def _pulled_back(self, call: Call, seeds: Sequence[Tensor], needed: Sequence[bool]) -> list[Cotangent]:
        given, returned = call.params["form"]
        places = _places(given)
        parts: list[Cotangent] = [None] * len(call.inputs)
        for key, rule in self._vjps.items():
            if rule is None or not any(needed[place] for position in _group(key) for place in places[position]):
                continue
            result = rule(
                *[_packed(returned, each) for each in (seeds, call.outputs)],
                *_packed(given, call.inputs),
                **call.params["static"],
            )
            results = _unpacked(f"the rule for inputs {key}", result, len(key)) if isinstance(key, tuple) else [result]
            for position, tree in zip(_group(key), results):
                leaves = _leaves(f"the rule for input {position}", tree, given.child(position))
                for place, part in zip(places[position], leaves):
                    keep = part is None or isinstance(part, Rows) or not needed[place]
                    parts[place] = part if keep else as_tensor(part, call.inputs[place].dtype)
        return parts

    def jvp(self, call: Call, tangents: Sequence[Tangent]) -> list[Tangent]:
        _refuse_outer(call, [tangent is not None for tangent in tangents])
        if self._jvp is None:
            raise NotImplementedError(f"forward mode needs a jvp rule, and '{self.name}' has none; pass jvp=")
        given, returned = call.params["form"]
        filled = _packed(given, list(map(or_zeros, tangents, call.inputs[: given.num_leaves])))
        out, inputs = _packed(returned, call.outputs), _packed(given, call.inputs)
        results = _leaves("the jvp rule", self._jvp(filled, out, *inputs, **call.params["static"]), returned)
        return [
            as_tensor(tangent, output.dtype) if tangent is not None and output.dtype.is_floating_point else None
            for tangent, output in zip(results, call.outputs)
        ]


def _refuse_outer(call: Call, wanted: Sequence[bool]) -> None:
    """After its arguments, a `custom_vjp` takes the function's results."""
    if any(wanted[call.params["form"][0].num_leaves :]):
        raise ValueError("it uses an outer tensor that is being differentiated; pass that as an argument")


def _is_numbers(x: Any) -> bool:
    """Whether it is a plain list of numbers, which is one array to any op."""
    return type(x) in (list, tuple) and len(x) > 0 and all(np.isscalar(each) or _is_numbers(each) for each in x)


def _places(structure: trees.Structure) -> list[range]:
    """Where the leaves of each argument are among those of all."""
    ends = list(itertools.accumulate(child.num_leaves for child in structure.children()))
    return list(map(range, [0, *ends], ends))


def _group(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _positional_counts(function: Callable[..., Any]) -> tuple[int, int | None]:
    parameters = inspect.signature(function).parameters.values()
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    unbounded = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return sum(p.default is p.empty for p in positional), None if unbounded else len(positional)


def _packed(structure: trees.Structure, tensors: Sequence[Tensor]) -> Any:
    return structure.unflatten(map(as_tensor, tensors[: structure.num_leaves]))


def _leaves(what: str, result: Any, structure: trees.Structure) -> list[Any]:
    """What a rule gave for each leaf. None stands for zeros, and a tuple may stand for a list or a named tuple."""
    if result is None or structure.is_leaf():
        return [result] * structure.num_leaves
    children = structure.children()
    if issubclass(structure.type, (tuple, list)):
        parts = _unpacked(what, result, len(children))
    else:
        try:
            parts = structure.one_level().flatten_up_to(result) if children else []
        except ValueError:
            raise TypeError(f"{what} must return {trees.describe(structure)}, but returned {result!r}") from None
    return [leaf for part, child in zip(parts, children) for leaf in _leaves(what, part, child)]


def _unpacked(what: str, result: Any, count: int) -> Sequence[Any]:
    if not isinstance(result, (tuple, list)) or len(result) != count:
        raise TypeError(f"{what} must return a tuple of {count}, but returned {result!r}")
    return result


def _outputs(result: Any, accepts: Callable[[Any], bool], kind: str) -> tuple[list[Any], trees.Structure]:
    outputs, structure = trees.split(tuple(result) if type(result) is list else result)
    if not outputs or not all(map(accepts, outputs)):
        raise TypeError(f"the function must return a {kind} or a tree of them, but returned {result!r}")
    return outputs, structure


def _named(function: Callable[..., Any], like: Callable[..., Any], name: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = like.__doc__
    return op(function)


def custom_op(forward: Callable[..., Any], vjps: Mapping[Any, Rule | None], jvp: Rule | None = None) -> Rule:
    """A differentiable op from `forward`, which takes and returns PopXL tensors. Rules take and return `Tensor`s.

    Keyword arguments are static, and reach `forward` and every rule. `forward` is called once to learn its results'
    types, and again for each graph that holds it. In a loop, branch or subgraph it must depend on its arguments alone.
    It gets copies of all but variables. Inputs and results may be trees, and derivatives then nest as they do.

    Args:
        vjps: from an input's position to `rule(g, out, *inputs)`, or from a tuple of positions to a rule that returns
            a tuple, or from either to None for no gradient. Every input is in exactly one key. With several outputs,
            `g` and `out` are tuples, and an unused output's `g` is zeros. A rule that nobody needs is never called.
        jvp: `jvp(tangents, out, *inputs)`, for forward mode. `tangents` is a tuple with an entry for each input.
    """
    with attributed(current_origin("custom_op")):
        rules = _Rules(forward, vjps, jvp)

    def emit(*inputs: Any, static: dict[str, Any], form: list[Any], ipu: int) -> list[Any]:
        with placed(ipu), bridged():
            result = forward(*form[0].unflatten(map(_private_copy, inputs)), **static)
        outputs, form[1] = _outputs(result, lambda x: isinstance(x, popxl.Tensor), "PopXL tensor")
        return [popxl.ops.identity(x) if isinstance(x, popxl.tensor.Variable) else x for x in outputs]

    def apply(*arguments: Any, **static: Any) -> Any:
        inputs, given = rules.inputs(arguments)
        primitive, form = rules.primitive(given, emit, costly=True, users_calls=True), [given, given]
        outputs = primitive(*inputs, static=static, form=form, ipu=current_ipu())
        return form[1].unflatten(outputs)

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

    def emit(*tensors: Any, static: dict[str, Any], form: Any) -> Sequence[Any]:
        return tensors[form[0].num_leaves :]

    def apply(*arguments: Any, **static: Any) -> Any:
        inputs, given = rules.inputs(arguments)
        results, returned = _outputs(fn(*given.unflatten(map(stop_gradient, inputs)), **static), is_tensor, "Tensor")
        primitive = rules.primitive(given, emit, batch=with_mapped_rules, forwards=True)
        outputs = primitive(*inputs, *map(as_tensor, results), static=static, form=(given, returned))
        return returned.unflatten(map(as_exact_as, outputs, results))

    return _named(apply, fn, rules.name)
