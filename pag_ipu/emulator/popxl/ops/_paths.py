"""PopXL keeps nearly every op in a module of its own. These stand-ins let `from popxl.ops.call import ...` work."""

from __future__ import annotations

import sys
from types import ModuleType

from . import (
    _control,
    _elementwise,
    _indexing,
    _network,
    _random,
    _reduce,
    _resampling,
    _shape,
    _spatial,
    _transfer,
    utils,
)
from . import collectives as _collectives
from . import var_updates as _var_updates

_FAMILIES = {
    _control: "call conditional repeat",
    _elementwise: "abs add ceil clip cos div equal exp floor fmod gelu geluerf greater increment_mod isfinite isinf "
    "isnan log logical_and logical_not logical_or mul negate pow relu scaled_add sign sin sqrt sub swish tanh where",
    _indexing: "dynamic_slice dynamic_update gather onehot scatter scatter_reduce",
    _network: "batch_norm group_norm matmul negative_log_likelihood softmax",
    _random: "dropout random random_seed shaped_dropout",
    _reduce: "argminmax cumsum histogram l1 l2 lamb logsum logsumexp max mean median min prod sum sumsquare topk",
    _shape: "concat detach identity init reshape slice split squeeze subsample transpose",
    _resampling: "interpolate roialign",
    _spatial: "conv pool",
    _transfer: "code_copy host_load host_store io_tile_copy ipu_copy print_tensor remote_load remote_store",
    utils: "cast",
    _collectives: "collectives.all_reduce collectives.collectives collectives.replicated_all_gather "
    "collectives.replicated_all_reduce collectives.replicated_reduce_scatter",
    _var_updates: "var_updates.accumulate var_updates.adam_updater var_updates.adam_var_update "
    "var_updates.copy_var_update",
}


def register() -> None:
    for family, paths in _FAMILIES.items():
        public = {name: value for name, value in vars(family).items() if not name.startswith("_")}
        for path in paths.split():
            module = ModuleType(f"{__package__}.{path}", family.__doc__)
            vars(module).update(public)
            sys.modules[module.__name__] = module
            parent, _, name = module.__name__.rpartition(".")
            # An op hides the module of the same name, as in PopXL.
            vars(sys.modules[parent]).setdefault(name, module)
    vars(sys.modules[f"{__package__}.max"])["maximum"] = _elementwise.maximum
