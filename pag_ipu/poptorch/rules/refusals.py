"""The ATen ops that have no rule on purpose, each with its reason."""

from __future__ import annotations

from pag_ipu.poptorch.rules.table import REFUSALS

DATA_SHAPE = (
    "the shape of its result depends on the data, and an IPU program's shapes are fixed; "
    "keep the full shape and mask with torch.where, or use torch.nonzero_static"
)
_UNSYMMETRIC = "only symmetric eigenproblems are solved on the device; use torch.linalg.eigh"
_RESIDUALS = "the shape of its residuals depends on the data; use torch.linalg.pinv(a) @ b"
_BITS = "it needs the bits of a float, which PopXL cannot read"
_DEGREE = "the degree is a tensor, so the length of the recurrence depends on the data"
_UNWRITTEN = "PopXL has no such op, and no formula for it has been written"

_FAMILIES = ("chebyshev", "shifted_chebyshev")
_REASONS = {
    DATA_SHAPE: "nonzero masked_select _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive",
    _RESIDUALS: "linalg_lstsq",
    _UNSYMMETRIC: "linalg_eig _linalg_eigvals",
    _BITS: "nextafter hash_tensor",
    _DEGREE: " ".join(f"special_{family}_polynomial_{kind}" for family in _FAMILIES for kind in "tuvw")
    + """ special_hermite_polynomial_h special_hermite_polynomial_he special_laguerre_polynomial_l
        special_legendre_polynomial_p""",
    _UNWRITTEN: """special_airy_ai special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1
        special_modified_bessel_k0 special_modified_bessel_k1 special_scaled_modified_bessel_k0
        special_scaled_modified_bessel_k1 special_spherical_bessel_j0 linalg_ldl_factor_ex linalg_ldl_solve binomial
        histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors""",
}
REFUSALS.update({name: reason for reason, names in _REASONS.items() for name in names.split()})
