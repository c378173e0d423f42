"""Layers whose weights are divided among a group, as in Megatron-LM. The group's members hold the same activations.

Gradients are exact transposes, so a replicated input gets a partial gradient on each member. The all-reduce that
made that input sums them on the way back, and no op is needed at a layer's entrance.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from pag_ipu import ops
from pag_ipu.core.origin import op
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.float32_sums import as_total
from pag_ipu.ops.lookup import checked_indices, take
from pag_ipu.ops.operands import as_axis, as_float, as_tensor, convert, known_data, widen
from pag_ipu.ops.replicas import Grouping, as_grouping, replica_index
from pag_ipu.ops.shape import resized
from pag_ipu.parallel.examples import check_same_examples


@op
def local_block(x: Any, axis: int = 0, *, group: Any = None) -> Tensor:
    """Rank k's block of `axis`, out of a tensor that every member holds whole. Nothing is sent.

    Blocks are `ceil(length / G)` long and padded with zeros, as those of a `pag.Shard` are.
    """
    x, group = as_tensor(x), as_grouping(group)
    check_same_examples("tensor", x, group)
    axis = as_axis(axis, x.ndim)
    padding = -x.shape[axis] % group.size
    if padding:
        x = ops.concat([x, ops.zeros(resized(x.shape, axis, padding), x.dtype)], axis)
    block = resized(x.shape, axis, x.shape[axis] // group.size)
    if group.size == 1 or not x.size:
        return ops.reshape(x, block)
    return take(ops.reshape(x, (*block[:axis], group.size, *block[axis:])), replica_index(group), axis=axis)


def _product(x: Any, weight: Any) -> Tensor:
    if len(np.shape(weight)) != 2:
        raise ValueError(f"the weight must be a matrix, (inputs, outputs), but got {as_tensor(weight)._value}")
    return ops.matmul(x, weight)


def _with_bias(y: Tensor, bias: Any) -> Tensor:
    if bias is not None and np.shape(bias) != y.shape[-1:]:
        raise ValueError(f"the bias must have one entry for each of {y.shape[-1]} outputs, not shape {np.shape(bias)}")
    return y if bias is None else y + bias


@op
def column_parallel_linear(
    x: Any, weight: Any, bias: Any = None, *, group: Any = None, gather_output: bool = False
) -> Tensor:
    """This rank's columns of `x @ W + b`, from its blocks of them: `(inputs, outputs / G)` and `(outputs / G,)`.

    Nothing is sent, unless `gather_output` asks for all the columns.
    """
    group = as_grouping(group)
    check_same_examples("input", x, group)
    y = _with_bias(_product(x, weight), bias)
    return ops.all_gather(y, group=group, axis=-1) if gather_output else y


@op
def row_parallel_linear(x: Any, weight: Any, bias: Any = None, *, group: Any = None) -> Tensor:
    """All of `X @ W + b`, from this rank's columns of `X` and rows of `W`, by one all-reduce. The bias is whole."""
    return _with_bias(ops.all_reduce(_product(x, weight), group=group), bias)


def _vocabulary(vocab_size: int | None, block: int, group: Grouping) -> int:
    size = block * group.size if vocab_size is None else vocab_size
    if size < 1 or -(-size // group.size) != block:
        raise ValueError(f"a vocabulary of {size} over {group.size} replicas does not make blocks of {block}")
    return size


@op
def vocab_parallel_embedding(table: Any, ids: Any, *, group: Any = None, vocab_size: int | None = None) -> Tensor:
    """Rows `ids` of a table of which each rank holds a block, by one all-reduce. All members pass the same `ids`.

    Give `vocab_size` if the blocks are padded, so that an id in the padding is an error.
    """
    table, group = as_float(table), as_grouping(group)
    if not table.ndim:
        raise ValueError(f"the table must have rows, but got {table._value}")
    check_same_examples("ids", ids, group)
    ids = checked_indices(ids, _vocabulary(vocab_size, len(table), group), "an id")
    local = ids - replica_index(group) * len(table)
    held = (local >= 0) & (local < len(table))
    rows = ops.gather(table, ops.where(held, local, 0))
    return ops.all_reduce(ops.where(ops.reshape(held, held.shape + (1,) * (table.ndim - 1)), rows, 0), group=group)


def _checked_labels(labels: Any, size: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Which labels count, and the labels with 0 for the others."""
    labels = as_tensor(labels)
    if labels.dtype.is_floating_point:
        raise TypeError(f"labels must be integers, but got {labels._value}")
    data = known_data(labels)
    xp, labels = (ops, ops.cast(labels, np.int32)) if data is None else (np, data.astype(np.int64))
    counted = labels != ignore_index
    # A negative label is an error, where a negative index would count from the end.
    labels = xp.where(counted, xp.where(labels < 0, labels - size, labels), 0)
    return as_tensor(counted), checked_indices(labels, size, "a label")


@op
def vocab_parallel_cross_entropy(
    logits: Any,
    labels: Any,
    *,
    group: Any = None,
    vocab_size: int | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`ops.cross_entropy` of logits of which each rank holds a block of the last axis, on every member.

    Three numbers are all-reduced for each example, or four with smoothing; the logits never travel.
    Give `vocab_size` if the blocks are padded, so that the padding is not counted as classes.
    """
    logits, group = as_float(logits), as_grouping(group)
    if not logits.ndim or np.shape(labels) != logits.shape[:-1]:
        raise ValueError(f"labels of shape {np.shape(labels)} do not match {logits._value}, whose last axis is classes")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', but got {reduction!r}")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, but got {label_smoothing}")
    check_same_examples("labels", labels, group)
    block = logits.shape[-1]
    size = _vocabulary(vocab_size, block, group)
    counted, labels = _checked_labels(labels, size, ignore_index)

    classes = replica_index(group) * block + np.arange(block)
    scores = widen(logits) if size == block * group.size else ops.where(classes < size, widen(logits), -np.inf)
    # The shift cancels in the loss, so no derivative of any order passes through it.
    peak = ops.all_reduce(ops.max(ops.stop_gradient(scores), -1, keepdims=True), "max", group=group)
    shifted = scores - peak
    terms = [ops.exp(shifted), ops.where(classes == ops.reshape(labels, peak.shape), shifted, 0)]
    if label_smoothing:
        terms.append(ops.where(classes < size, shifted, 0))
    total, picked, *spread = ops.all_reduce(ops.stack([ops.sum(term, -1) for term in terms]), group=group)
    if label_smoothing:
        picked = picked * (1 - label_smoothing) + spread[0] * (label_smoothing / size)

    losses = ops.where(counted, ops.log(total) - picked, 0)
    if reduction == "mean":
        losses = ops.sum(losses) / ops.maximum(ops.cast(ops.sum(counted), np.float32), 1)
    return as_total(ops.sum(losses), logits.dtype) if reduction == "sum" else convert(losses, logits.dtype)
