"""PopXL's ops. Each adds to the current graph, and takes only tensors of that graph."""

from . import _paths, _transfer, collectives, utils, var_updates
from ._control import CallSiteInfo, call, call_with_info, conditional, conditional_with_info, repeat, repeat_with_info
from ._elementwise import (
    abs,
    add,
    add_,
    ceil,
    clamp,
    clip,
    cos,
    div,
    equal,
    exp,
    exp_,
    floor,
    fmod,
    gelu,
    gelu_,
    geluerf,
    geluerf_,
    greater,
    increment_mod,
    increment_mod_,
    isfinite,
    isinf,
    isnan,
    log,
    log2,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    mul,
    negate,
    pow,
    relu,
    relu_,
    scaled_add,
    scaled_add_,
    sign,
    sin,
    sqrt,
    sub,
    swish,
    swish_,
    tanh,
    where,
)
from ._indexing import (
    dynamic_slice,
    dynamic_update,
    dynamic_update_,
    gather,
    groupedgather,
    onehot,
    scatter,
    scatter_reduce,
    tied_gather,
)
from ._network import (
    batch_norm_inference,
    group_norm,
    layer_norm,
    matmul,
    matmul_pow2scaled,
    nll_loss,
    nll_loss_with_softmax_grad,
    softmax,
)
from ._random import dropout, random_normal, random_uniform, shaped_dropout, split_random_seed
from ._reduce import (
    argmax,
    argmin,
    cumsum,
    histogram,
    l1,
    l2,
    lamb_square,
    logsum,
    logsumexp,
    max,
    mean,
    median,
    min,
    prod,
    sum,
    sumsquare,
    topk,
)
from ._resampling import interpolate, roi_align
from ._shape import (
    concat,
    concat_,
    detach,
    detach_,
    flatten,
    flatten_,
    identity,
    init,
    rename,
    reshape,
    reshape_,
    slice,
    slice_,
    split,
    squeeze,
    subsample,
    transpose,
    transpose_,
)
from ._spatial import (
    PadType,
    average_pool,
    conv,
    conv_pow2scaled,
    conv_transpose,
    conv_transpose_pow2scaled,
    max_pool,
)
from ._transfer import (
    host_load,
    host_store,
    io_tile_copy,
    ipu_copy,
    remote_code_load,
    remote_load,
    remote_load_,
    remote_store,
)
from .utils import cast, pow2scale_cast_from_fp8, pow2scale_cast_to_fp8

# What it does with a gradient is for `autodiff` to read.
print_tensor = utils._keeping_arguments(_transfer.print_tensor)

_paths.register()

# fmt: off
__all__ = [
    "CallSiteInfo", "PadType", "abs", "add", "add_", "argmax", "argmin", "average_pool", "batch_norm_inference", "call",
    "call_with_info", "cast", "ceil", "clamp", "clip", "collectives", "concat", "concat_", "conditional",
    "conditional_with_info", "conv", "conv_pow2scaled", "conv_transpose", "conv_transpose_pow2scaled", "cos", "cumsum",
    "detach", "detach_", "div", "dropout", "dynamic_slice", "dynamic_update", "dynamic_update_", "equal", "exp", "exp_",
    "flatten", "flatten_", "floor", "fmod", "gather", "gelu", "gelu_", "geluerf", "geluerf_", "greater", "group_norm",
    "groupedgather", "histogram", "host_load", "host_store", "identity", "increment_mod", "increment_mod_", "init",
    "interpolate", "io_tile_copy", "ipu_copy", "isfinite", "isinf", "isnan", "l1", "l2", "lamb_square", "layer_norm",
    "log", "log2", "logical_and", "logical_not", "logical_or", "logsum", "logsumexp", "matmul", "matmul_pow2scaled",
    "max", "max_pool", "maximum", "mean", "median", "min", "mul", "negate", "nll_loss", "nll_loss_with_softmax_grad",
    "onehot", "pow", "pow2scale_cast_from_fp8", "pow2scale_cast_to_fp8", "print_tensor", "prod", "random_normal",
    "random_uniform", "relu", "relu_", "remote_code_load", "remote_load", "remote_load_", "remote_store", "rename",
    "repeat", "repeat_with_info", "reshape", "reshape_", "roi_align", "scaled_add", "scaled_add_", "scatter",
    "scatter_reduce", "shaped_dropout", "sign", "sin", "slice", "slice_", "softmax", "split", "split_random_seed",
    "sqrt", "squeeze", "sub", "subsample", "sum", "sumsquare", "swish", "swish_", "tanh", "tied_gather", "topk",
    "transpose", "transpose_", "utils", "var_updates", "where",
]
# fmt: on
