"""PopXL's ops. Each adds to the current graph, and takes only tensors of that graph."""

from . import _paths, collectives, utils, var_updates
from ._control import CallSiteInfo, call, call_with_info, repeat, repeat_with_info, conditional, conditional_with_info
from ._elementwise import add, add_, sub, mul, div, fmod, pow, maximum, equal, greater, logical_and, logical_or, logical_not, where, scaled_add, scaled_add_, isnan, isinf, isfinite, clip, increment_mod, increment_mod_, log2, abs, negate, sign, ceil, floor, sqrt, exp, exp_, log, sin, cos, tanh, relu, relu_, gelu, gelu_, geluerf, geluerf_, swish, swish_, clamp
from ._indexing import gather, tied_gather, groupedgather, scatter, scatter_reduce, dynamic_slice, dynamic_update, dynamic_update_, onehot
from ._network import matmul, matmul_pow2scaled, softmax, group_norm, layer_norm, batch_norm_inference, nll_loss, nll_loss_with_softmax_grad
from ._random import split_random_seed, random_uniform, random_normal, dropout, shaped_dropout
from ._reduce import argmax, argmin, cumsum, topk, histogram, lamb_square, sum, mean, max, min, prod, median, sumsquare, l1, l2, logsum, logsumexp
from ._shape import init, identity, detach, detach_, reshape, reshape_, flatten, flatten_, squeeze, transpose, transpose_, slice, slice_, subsample, concat, concat_, split, rename
from ._spatial import conv, conv_transpose, average_pool, max_pool, conv_pow2scaled, conv_transpose_pow2scaled, interpolate, roi_align, PadType
from ._transfer import host_load, host_store, remote_load, remote_load_, remote_store, remote_code_load, ipu_copy, io_tile_copy, print_tensor
from .utils import cast, pow2scale_cast_from_fp8, pow2scale_cast_to_fp8

_paths.register()
