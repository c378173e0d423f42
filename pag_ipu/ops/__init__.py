"""The differentiable ops. They follow NumPy's names, `axis` and `keepdims`, and each takes `name=`."""

from pag_ipu.core.library import library as _library
from pag_ipu.ops import fft as fft
from pag_ipu.ops import indexing as _indexing
from pag_ipu.ops import inplace as _inplace
from pag_ipu.ops import linalg as linalg
from pag_ipu.ops import logic as _logic
from pag_ipu.ops import lookup as _lookup
from pag_ipu.ops import operands as _operands
from pag_ipu.ops import placement as _placement
from pag_ipu.ops import shape as _shape
from pag_ipu.ops.activations import (
    celu,
    elu,
    gelu,
    glu,
    hardsigmoid,
    hardswish,
    hardtanh,
    leaky_relu,
    log_sigmoid,
    mish,
    prelu,
    relu,
    relu6,
    selu,
    sigmoid,
    silu,
    softplus,
    softsign,
)
from pag_ipu.ops.arithmetic import add, div, floor_divide, fmod, mod, mul, neg, sub
from pag_ipu.ops.collectives import all_gather, all_reduce, all_to_all, broadcast, reduce_scatter
from pag_ipu.ops.contraction import dot, einsum, outer, tensordot
from pag_ipu.ops.convolution import conv, conv_transpose
from pag_ipu.ops.creation import (
    arange,
    broadcast_to,
    cast,
    full,
    full_like,
    identity,
    ones,
    ones_like,
    stop_gradient,
    zeros,
    zeros_like,
)
from pag_ipu.ops.distances import l1_distance, l2_distance
from pag_ipu.ops.dot_attention import attention
from pag_ipu.ops.exponential import erf, erfc, exp, expm1, log, log1p, log2, log10, logaddexp
from pag_ipu.ops.grids import diag, linspace
from pag_ipu.ops.inplace import add_to, assign, write_
from pag_ipu.ops.logic import (
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    where,
)
from pag_ipu.ops.lookup import gather
from pag_ipu.ops.losses import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    kl_div,
    l1_loss,
    margin_ranking_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
)
from pag_ipu.ops.norms import batch_norm, group_norm, layer_norm, rms_norm
from pag_ipu.ops.piecewise import (
    abs,
    ceil,
    clip,
    floor,
    isfinite,
    isinf,
    isnan,
    maximum,
    minimum,
    nan_to_num,
    round,
    sign,
    trunc,
)
from pag_ipu.ops.pools import avg_pool, max_pool
from pag_ipu.ops.powers import cbrt, exp2, hypot, pow, reciprocal, rsqrt, sqrt, square
from pag_ipu.ops.printing import print
from pag_ipu.ops.probabilities import log_softmax, logsumexp, softmax
from pag_ipu.ops.products import matmul
from pag_ipu.ops.random import dropout
from pag_ipu.ops.rearrange import (
    diagonal,
    expand_dims,
    eye,
    flip,
    one_hot,
    pad,
    ravel,
    repeat,
    roll,
    squeeze,
    stack,
    tile,
    tril,
    triu,
)
from pag_ipu.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumprod,
    cumsum,
    max,
    mean,
    min,
    norm,
    prod,
    std,
    trace,
    var,
)
from pag_ipu.ops.replicas import replica_index
from pag_ipu.ops.scatter import multi_slice, scatter_add, segment_sum, take_along_axis
from pag_ipu.ops.shape import concat, moveaxis, reshape, slice, split, sum, swapaxes, transpose
from pag_ipu.ops.sharded import sharded_gather
from pag_ipu.ops.sorting import argsort, searchsorted, sort, topk
from pag_ipu.ops.special import (
    digamma,
    erfcx,
    erfinv,
    gammainc,
    gammaincc,
    i0,
    i0e,
    i1,
    i1e,
    lgamma,
    log_ndtr,
    ndtri,
    polygamma,
    zeta,
)
from pag_ipu.ops.trigonometric import (
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    cos,
    cosh,
    sin,
    sinh,
    tan,
    tanh,
)

# Every function imported above is public; of the modules, only `fft` and `linalg` are.
__all__ = sorted(name for name, member in vars().items() if callable(member) and not name.startswith("_"))

vars(_library).update({name: globals()[name] for name in __all__})
vars(_library).update(
    as_tensor=_operands.as_tensor,
    widen=_operands.widen,
    fetched=_placement.fetched,
    on_ipu=_placement.on_ipu,
    sum_to=_shape.sum_to,
    join_rows=_lookup.join_rows,
    join_windows=_shape.join_windows,
    add_rows=_lookup.add_rows,
    bool_and=_logic.bool_and,
    bool_or=_logic.bool_or,
    bool_xor=_logic.bool_xor,
    bool_not=_logic.bool_not,
    getitem=_indexing.getitem,
    setitem=_indexing.setitem,
    isub=_inplace.isub,
    imul=_inplace.imul,
    idiv=_inplace.idiv,
)
