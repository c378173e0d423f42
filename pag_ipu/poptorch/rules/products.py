"""Matrix products, convolutions and distances."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from pag_ipu import ops
from pag_ipu.core.tensor import Tensor
from pag_ipu.ops.scatter import take_checked
from pag_ipu.poptorch.rules.checks import refuse_if
from pag_ipu.poptorch.rules.reductions import vector_norm
from pag_ipu.poptorch.rules.sorting import search
from pag_ipu.poptorch.rules.table import add


def _product(a: Tensor, b: Tensor, *out_dtype: Any) -> Tensor:
    if a.dtype.is_floating_point:
        return a @ b
    # PopXL multiplies only matrices of floats, which would round integers.
    return (a * b).sum(-1) if b.ndim == 1 else (a[..., None] * b[..., None, :, :]).sum(-2)


def _plus(bias: Tensor, product: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    if not product.dtype.is_floating_point:
        bias, beta, alpha = ops.cast(bias, product.dtype), int(beta), int(alpha)
    product = product if alpha == 1 else product * alpha if alpha else ops.zeros_like(product)
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _add_summed_products(bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    inner = len(b) * b.shape[1]
    return _plus(bias, _product(a.swapaxes(0, 1).reshape(a.shape[1], inner), b.reshape(inner, b.shape[2])), **factors)


def _trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    letters = "abcdefghijklmnopqrstuvwxyz"[: a.ndim + len(axes[0])]
    *inputs, output = ("".join(np.delete(list(letters), list(absent)).tolist()) for absent in axes[:4])
    return ops.einsum(f"{','.join(inputs)}->{output}", a, b, c)


def grouped_product(x: Tensor, weights: Tensor, ends: Any = None, bias: Any = None, out_dtype: Any = None) -> Tensor:
    """Rows of `x` in groups that `ends` marks, each times its own matrix, as in a mixture of experts.

    Each group is padded to whole blocks of the mean group's size. That makes under twice as many blocks as groups,
    so the work is under twice the least, however uneven the groups are.
    """
    if bias is not None or (ends is not None and (x.ndim, weights.ndim) != (2, 3)):
        raise NotImplementedError(
            "offsets can divide only the rows of a matrix among a stack of matrices, with no bias"
        )
    if ends is None:
        return x @ weights
    groups, size = len(weights), -(-len(x) // len(weights))
    starts = ops.pad(ends[:-1], (1, 0))
    refuse_if((ends < starts) | (ends > len(x)), f"the offsets must rise from 0 to at most {len(x)}")
    blocks = (ends - starts + (size - 1)) // size
    block_ends, most = ops.cumsum(blocks), (len(x) + groups * (size - 1)) // size
    shifts = (block_ends - blocks) * size - starts
    owners = ops.minimum(search(block_ends, ops.arange(most), right=True), groups - 1)
    sources = np.arange(most * size).reshape(most, size) - take_checked(shifts, owners)[:, None]
    rows = take_checked(x, ops.clip(sources, 0, len(x) - 1))
    products = ops.where((sources < take_checked(ends, owners)[:, None])[..., None], rows, 0) @ take_checked(
        weights, owners
    )
    group = search(ends, ops.arange(len(x)), right=True)
    places = ops.clip(take_checked(shifts, ops.minimum(group, groups - 1)) + np.arange(len(x)), 0, most * size - 1)
    return ops.where((group < groups)[:, None], take_checked(products.reshape(most * size, -1), places), 0)


def convolution(x: Tensor, weight: Tensor, bias: Any, *geometry: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = geometry[:6]
    if not x.dtype.is_floating_point:
        raise NotImplementedError("PopXL convolves only floats; convert the operands with .float()")
    if transposed:
        return ops.conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return ops.conv(x, weight, bias, stride, padding, dilation, groups)


def _cdist(a: Tensor, b: Tensor, p: float = 2, *mode: Any) -> Tensor:
    if a.ndim == b.ndim == 2 and p in (1, 2):
        return ops.l1_distance(a, b) if p == 1 else ops.l2_distance(a, b)
    return ops.norm(a[..., None, :] - b[..., None, :, :], p, -1)


def _pdist(x: Tensor, p: float = 2) -> Tensor:
    pairs: Sequence[np.ndarray] = np.triu_indices(len(x), 1)
    return _cdist(x, x, p)[pairs] if p in (1, 2) else vector_norm(x[pairs[0]] - x[pairs[1]], p, -1)


add(
    {
        "mm bmm mv dot vdot _int_mm": _product,
        "addmm baddbmm addmv": lambda bias, a, b, **factors: _plus(bias, _product(a, b), **factors),
        "addbmm": _add_summed_products,
    },
    promotes="result",
)
add(
    {
        "_trilinear": _trilinear,
        # The second is what Hugging Face's models call for any type but bfloat16.
        "_grouped_mm transformers.grouped_mm_fallback": grouped_product,
        "convolution _convolution": convolution,
        "conv_tbc": lambda x, weight, bias, pad=0: ops.conv(x.transpose(1, 2, 0), weight.T, bias, 1, pad).transpose(
            2, 0, 1
        ),
        "_cdist_forward _euclidean_dist": _cdist,
        "_pdist_forward": _pdist,
    }
)
