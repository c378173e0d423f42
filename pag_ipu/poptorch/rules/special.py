"""Special functions."""

from pag_ipu import ops
from pag_ipu.poptorch.rules.table import add

add(
    {
        "lgamma": ops.lgamma,
        "digamma": ops.digamma,
        "polygamma": ops.polygamma,
        "polygamma_": lambda x, n: ops.polygamma(n, x),
        "special_zeta": ops.zeta,
        "erfinv": ops.erfinv,
        "special_ndtri": ops.ndtri,
        "special_erfcx": ops.erfcx,
        "special_log_ndtr": ops.log_ndtr,
        "i0 special_modified_bessel_i0": ops.i0,
        "special_i1 special_modified_bessel_i1": ops.i1,
        "special_i0e": ops.i0e,
        "special_i1e": ops.i1e,
        "igamma": ops.gammainc,
        "igammac": ops.gammaincc,
    },
    promotes="result",
)
