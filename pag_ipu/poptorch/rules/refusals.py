"""The ATen ops that have no rule on purpose, each with its reason."""

from __future__ import annotations

from pag_ipu.poptorch.rules.table import REFUSALS

DATA_SHAPE = (
    "the shape of its result depends on the data, and an IPU program's shapes are fixed; "
    "keep the full shape and mask with torch.where, or use torch.nonzero_static"
)
_REASONS = {
    DATA_SHAPE: "nonzero masked_select _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive bincount",
}
REFUSALS.update({name: reason for reason, names in _REASONS.items() for name in names.split()})
