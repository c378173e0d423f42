"""The loss and its gradients on one replica, summed over the micro-batches."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np
import optree

from pag_ipu import ops
from pag_ipu.control.pipeline.scans import pipelined_scan
from pag_ipu.control.scan.api import scan_with_sums
from pag_ipu.core import trees
from pag_ipu.core.linearize import Linearisation
from pag_ipu.core.origin import attributed, placed
from pag_ipu.core.tensor import Rows, Tensor
from pag_ipu.core.unscaling import scaled_by
from pag_ipu.ops.float32_sums import unrounded
from pag_ipu.ops.operands import as_tensor, is_tensor, widen
from pag_ipu.ops.placement import ipu_holding, on_ipu
from pag_ipu.runtime.executable import Executable
from pag_ipu.train.batches import BatchType, Mean
from pag_ipu.train.budget import Recomputation
from pag_ipu.train.model import Model
from pag_ipu.train.scaling import unclipped


class Sums(NamedTuple):
    """`count` is None unless the loss is a `Mean`. `gradients` has the dense parameters that the loss depends on.

    In float16, a micro-batch's gradients are worked out for its total over a `weight`, and then multiplied by that.
    """

    total: Tensor
    count: Tensor | None  # type: ignore[assignment]
    gradients: dict[str, Tensor]
    weight: Tensor | None = None


class Each(NamedTuple):
    """What is kept of every micro-batch."""

    rows: dict[str, Rows]
    aux: Any


class Objective:
    def __init__(
        self, loss_fn: Callable[..., Any], model: Model, has_aux: bool, accumulate: int, pipeline: bool
    ) -> None:
        self._loss_fn, self._model, self._has_aux, self._accumulate = loss_fn, model, has_aux, accumulate
        self._scan = pipelined_scan if pipeline else scan_with_sums

    def emit(
        self,
        executable: Executable,
        masters: Mapping[str, Tensor],
        state: list[Tensor],
        batch: BatchType,
        inputs: Sequence[Tensor],
        scale: Tensor | float | None,
        recomputation: Recomputation,
    ) -> tuple[list[Tensor], Sums, Each]:
        """The new state, and the results. The gradients are those of `scale` times the loss, unless that is None."""

        def body(state: list[Tensor], divided: Sequence[Tensor]) -> tuple[list[Tensor], Sums, Each]:
            pending = iter(divided)
            leaves = [next(pending) if part.divided else Tensor(x._value) for part, x in zip(batch.parts, inputs)]
            leaves = [self._model.as_data(x, part.kept) for part, x in zip(batch.parts, leaves)]
            args = trees.unflatten(batch.structure, leaves)
            return self._micro_batch(executable, masters, state, args, scale, recomputation)

        divided = [x for part, x in zip(batch.parts, inputs) if part.divided]
        is_single, model = self._accumulate == 1, self._model
        state, sums, each = body(state, divided) if is_single else self._scan(body, state, divided, self._accumulate)
        # Once a step: in the loop it would keep each gradient from joining its sum as soon as it is made.
        for name, gradient in sums.gradients.items():
            if name in model.halves and name not in model.offloaded:
                sums.gradients[name] = unclipped(gradient, self._accumulate if sums.weight is None else sums.weight)
        if is_single:
            return state, sums, each
        rows = {}
        for name, (indices, values) in each.rows.items():
            with placed(ipu_holding(values)):
                rows[name] = Rows(indices.reshape(-1), values.reshape(indices.size, *values.shape[2:]))
        return state, sums, Each(rows, each.aux)

    def _micro_batch(
        self,
        executable: Executable,
        masters: Mapping[str, Tensor],
        state: list[Tensor],
        args: Sequence[Any],
        scale: Tensor | float | None,
        recomputation: Recomputation,
    ) -> tuple[list[Tensor], Sums, Each]:
        model, found = self._model, []

        def total_of(leaves: Sequence[Tensor]) -> list[Tensor]:
            arguments = model.arguments(executable, dict(zip(model.names, leaves)), state, args)
            with attributed(None):
                result = self._loss_fn(*arguments)
            loss, new_state, aux = self._unpack(result)
            total, count = _total_and_count(loss)
            new_state = [] if model.state is None else model.state.checked(new_state, state, "loss_fn")
            found.extend([new_state, optree.tree_map(_as_output, aux, is_leaf=_is_mean)])
            return [total] if count is None else [total, count]

        trained = set(() if scale is None else model.trained)
        recomputation.begin()
        linearisation = Linearisation(
            total_of, [masters[name] for name in model.names], [name in trained for name in model.names]
        )
        (total, count, *_), (new_state, aux) = [*linearisation.outputs, None], found
        # A count that left a body beside the total seems to have a gradient, so only the walk can tell.
        if count is not None and any(linearisation.gradients([None, count])):
            raise ValueError(
                "the count of a pag.Mean depends on a trained parameter; pass it through ops.stop_gradient"
            )
        sums, each = Sums(on_ipu(0, total), on_ipu(0, count), {}), Each({}, aux)
        if scale is None:
            return state, sums, each

        seed, weight = on_ipu(ipu_holding(total), as_tensor(scale)), None
        if count is not None and model.halves:
            # The gradient of the total would overflow float16 where that of this micro-batch's mean fits.
            # The weight is one for all replicas, since a collective in the loss mixes their gradients.
            with placed(ipu_holding(total)):
                weight = ops.all_reduce(ops.maximum(on_ipu(ipu_holding(total), count), 1), "max")
                seed = seed / weight
            sums = sums._replace(weight=on_ipu(0, weight))
        is_scaled = weight is not None or isinstance(scale, Tensor) or scale != 1

        def finished(name: str, gradient: Tensor) -> Tensor:
            return _weighted(unclipped(gradient) if name in model.halves else gradient, weight)

        for name, variable in model.variables.items():
            if variable.name in executable.offloaded:
                offloaded = executable.offloaded[variable.name]
                offloaded.expect_gradient(self._accumulate > 1, functools.partial(finished, name))
        with attributed(None), scaled_by(seed if is_scaled else None), recomputation.backward():
            gradients = linearisation.gradients([seed])
        for name, gradient in zip(model.names, gradients):
            if gradient is None:
                continue
            if name not in model.sparse:
                sums.gradients[name] = _weighted(gradient.whole(), None if name in model.offloaded else weight)
            elif gradient.dense is None:
                indices, values = gradient.compact()
                each.rows[name] = Rows(indices, finished(name, values))
            else:
                raise ValueError(
                    f"sparse parameter {name!r} may only be looked up by rows, but the {gradient.dense_origin} "
                    "gives all of it a gradient; use the looked-up rows there, or take it out of sparse="
                )
        if not sums.gradients and not each.rows:
            raise ValueError("the loss depends on no parameter that is trained, so a step would change nothing")
        recomputation.end(optree.tree_leaves((new_state, sums, each)))
        return new_state, sums, each  # type: ignore[return-value]

    def _unpack(self, result: Any) -> tuple[Any, Any, Any]:
        parts = ["loss", *["new_state"] * (self._model.state is not None), *["aux"] * self._has_aux]
        several = isinstance(result, (tuple, list)) and not isinstance(result, Mean)
        if (len(result) if several else 1) != len(parts) or (several and len(parts) == 1):
            found = f"{len(result)} values" if several else "one value"
            hint = "; to return metrics too, pass has_aux=True" if several and not self._has_aux else ""
            raise TypeError(f"loss_fn must return {', '.join(parts)}, but returned {found}{hint}")
        named = dict(zip(parts, result if several else [result]))
        return named["loss"], named.get("new_state"), named.get("aux")


def _weighted(gradient: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return gradient
    with placed(ipu_holding(gradient)):
        return widen(gradient) * on_ipu(ipu_holding(gradient), weight)


def _is_mean(x: Any) -> bool:
    return isinstance(x, Mean)


def _as_output(leaf: Any, exact: bool = False) -> Any:
    if _is_mean(leaf):
        return Mean(*[_as_output(part, exact=True) for part in leaf])
    x = as_tensor(leaf)
    with placed(x._value.ipu):
        x = unrounded(x) if exact else x
        # A parameter that is returned as it is must not show the step's update.
        return ops.stop_gradient(x) if x._value.storage is None else ops.identity(x)


def _total_and_count(loss: Any) -> tuple[Tensor, Tensor | None]:
    total, count = loss if isinstance(loss, Mean) else (loss, None)
    if not is_tensor(total) or not total.dtype.is_floating_point:
        found = as_tensor(total)._value if is_tensor(total) else f"a {type(total).__name__}"
        raise TypeError(f"the loss must be a float tensor, but is {found}")
    total = as_tensor(total)
    if total.shape:
        raise ValueError(f"the loss must be a scalar, but is {total._value}; take its mean")
    if count is not None:
        if as_tensor(count).shape:
            raise ValueError(f"the count of a pag.Mean must be a scalar, but is {as_tensor(count)._value}")
        with placed(as_tensor(count)._value.ipu):
            count = ops.cast(count, np.float32)
    with placed(ipu_holding(total)):
        return ops.cast(total, np.float32), count
