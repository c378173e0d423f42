"""Seeds and dropout."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from pag_ipu.backend import popxl
from pag_ipu.core.origin import op, placed
from pag_ipu.core.primitive import Primitive, linear
from pag_ipu.core.scope import is_training
from pag_ipu.core.state import has_state, home_of, key_on, read_state, write_state
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.batching import Batch, repeated
from pag_ipu.ops.creation import cast, ones
from pag_ipu.ops.kernels import kernel
from pag_ipu.ops.logic import where
from pag_ipu.ops.operands import as_float, as_tensor, convert
from pag_ipu.ops.placement import current_ipu, move
from pag_ipu.ops.replicas import as_grouping, per_replica

# The hidden seed is equal on all replicas. Only the seeds drawn from it differ.
SEED = "seed"

# A split depends on the tile that holds the seed. So each IPU has one subgraph for it, whose input has one place.
split_seed = Primitive("split_seed", kernel("split_seed", lambda seed: popxl.ops.split_random_seed(seed, 2)))
# Unlike PopXL's dropout, whose mask follows its input's tile layout, this depends on the seed and shape alone.
uniform = Primitive("uniform", lambda seed, shape: popxl.ops.random_uniform(seed, shape), costly=True)

_STRIDE = np.array([0x9E3779B9, 0x85EBCA6B], np.uint32)
_ASIDE = np.array([0xC2B2AE35, 0x27D4EB2F], np.uint32)


def _batch_hidden(batch: Batch, seeds: Tensor) -> list[Tensor]:
    return [repeated(part, batch.size) for part in batch.apply(batch.first(0))]


@functools.lru_cache(maxsize=None)
def _afresh(primitive: Primitive) -> Primitive:
    """`primitive` for a seed that nothing else uses. Under `vmap`, one larger draw serves all the elements."""

    def rule(batch: Batch, seeds: Tensor, shape: tuple[int, ...], **params: Any) -> Tensor:
        return batch.apply(batch.first(0), shape=(batch.size, *shape))

    return dataclasses.replace(primitive, batch=rule)


def _batch_own(batch: Batch, seeds: Tensor) -> Tensor:
    offsets = _afresh(uniform)(batch.first(0), shape=seeds.shape) * 2**24
    return seeds + cast(cast(offsets, np.int32), np.uint32)


# Under `vmap` the hidden seed has equal rows. Draws tell the elements apart, and so does a seed that is handed out.
split_hidden_seed = dataclasses.replace(split_seed, batch=_batch_hidden)
_own_seed = Primitive("own_seed", lambda seed: seed, batch=_batch_own, view=True, forwards=True)


def beyond_draws(seed: Tensor) -> Tensor:
    """A hidden seed whose draws are none of those that follow from `seed`."""
    return split_hidden_seed(seed + _ASIDE)[0]


def _from_hidden_seed(same_across: Any) -> Tensor:
    if not has_state(SEED):
        raise RuntimeError("there is no hidden seed outside pag.compile and pag.Trainer; pass a PopXL seed as seed=")
    ipu = current_ipu()
    key = key_on(SEED, ipu)
    with placed(home_of(key)):
        kept, drawn = split_hidden_seed(read_state(key))
        write_state(key, kept)
        owners = as_grouping(None).ranks if same_across is None else as_grouping(same_across).leaders
        if any(owners):
            drawn = drawn + per_replica(owners, _STRIDE)
        return move(drawn, ipu, home_of(key))


@op
def next_seed(same_across: Any = None) -> Tensor:
    """A fresh PopXL seed for each call, step, replica and vmapped element, shared within the group `same_across`."""
    return _own_seed(_from_hidden_seed(same_across))


def draw(primitive: Primitive, shape: tuple[int, ...], seed: Any, same_across: Any) -> Tensor:
    """`primitive(seed, shape=shape)`, with the user's seed or else a fresh one."""
    if seed is None:
        return _afresh(primitive)(_from_hidden_seed(same_across), shape=shape)
    return primitive(as_seed(seed), shape=shape)


def derive_seed(seed: Tensor, number: Tensor) -> Tensor:
    """A seed for each value of the integer scalar `number`."""
    # Split first, or number 1 of one replica would get the seed of number 0 of the next.
    return split_seed(seed)[0] + cast(number, np.uint32) * _STRIDE


def as_seed(seed: Any, same_across: Any = None) -> Tensor:
    """The user's seed, or else a fresh one."""
    seed = next_seed(same_across) if seed is None else as_tensor(seed, np.uint32)
    if seed.shape != (2,) or seed.dtype != popxl.uint32:
        raise TypeError(f"a seed is uint32[2], but got {seed._value}")
    return seed


def as_probability(p: float) -> float:
    if not 0 <= p <= 1:
        raise ValueError(f"p is a probability, but got {p}")
    return p


def _batch_dropout(batch: Batch, x: Tensor, seed: Tensor, p: float) -> Tensor:
    if batch.mapped[1]:
        return batch.apply(batch.whole(0), batch.first(1))
    # The elements share a seed, as the rows of a Jacobian do, and so the mask of one element's shape.
    return x * batch.apply(ones(x.shape[1:], x.dtype), seed)


# The mask of PopXL's op follows its input's layout. The forward pass, a recomputation and every derivative call one
# subgraph, so they have one op and one layout, and only the seed is kept between them.
_dropout: Primitive = linear(
    "dropout",
    kernel("dropout", lambda x, seed, p: popxl.ops.dropout(x, seed, p)),
    lambda g, x, seed, p: _dropout(convert(g, x.dtype), seed, p=p),
    batch=_batch_dropout,
)


def dropped(x: Tensor, seed: Tensor, p: float, is_hidden: bool) -> Tensor:
    """Dropout. A user's seed must give one mask for every dtype, IPU and program, which PopXL's op does not."""
    if p == 1:
        return where(False, x, 0)
    return _dropout(x, seed, p=p) if is_hidden else where(uniform(seed, shape=x.shape) < p, 0, x * (1 / (1 - p)))


def dropout_seed(seed: Any, same_across: Any = None) -> Tensor:
    """For `dropped`."""
    return _from_hidden_seed(same_across) if seed is None else as_seed(seed)


@op
def dropout(x: Any, p: float, *, seed: Any = None, same_across: Any = None, training: bool | None = None) -> Tensor:
    """Zero each element with probability `p`, and scale the others by `1 / (1 - p)`. One `seed` gives one mask.

    `seed` defaults to `pag.next_seed(same_across)`, and `training` to `pag.is_training()`.
    """
    x, p = as_float(x), as_probability(p)
    if p == 0 or not x.size or not (is_training() if training is None else training):
        return x
    if p == 1:
        return where(False, x, 0)
    return dropped(x, dropout_seed(seed, same_across), float(p), seed is None)
