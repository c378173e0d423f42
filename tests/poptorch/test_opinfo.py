"""Every entry of torch's OpInfo agrees with torch in values and gradients, or is refused for a stated reason."""

import pytest
import torch

from tests.poptorch import opinfo

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_compiles"), pytest.mark.filterwarnings("ignore")]
PARTS, CASES_PER_GRAPH = 4, 20
_POLYNOMIALS = [f"{family}_polynomial_{kind}" for family in ("chebyshev", "shifted_chebyshev") for kind in "tuvw"]
_POLYNOMIALS += ["hermite_polynomial_h", "hermite_polynomial_he", "laguerre_polynomial_l", "legendre_polynomial_p"]
# The words of each refusal, and the entries that meet it on some or all of their samples.
REFUSALS = {
    "needs the data of a tensor": """item allclose cov equal narrow tensor_split nn.functional.one_hot
        nn.functional.gaussian_nll_loss""",
    "the shape of its result depends on the data": """combinations masked_select unique unique_consecutive
        nonzero argwhere sparse.sampled_addmm sparse.mm.reduce""",
    "without output_size": "repeat_interleave",
    "only symmetric": "linalg.eig linalg.eigvals",
    "its residuals": "linalg.lstsq linalg.lstsq.grad_oriented",
    "the bits of a float": "nextafter hash_tensor",
    "no bfloat16": "bfloat16",
    "the degree is a tensor": " ".join(f"special.{name}" for name in _POLYNOMIALS),
    "no formula for it": """histogram histogramdd linalg.ldl_factor linalg.ldl_factor_ex linalg.ldl_solve
        special.airy_ai special.bessel_j0 special.bessel_j1 special.bessel_y0 special.bessel_y1
        special.modified_bessel_k0 special.modified_bessel_k1 special.scaled_modified_bessel_k0
        special.scaled_modified_bessel_k1 special.spherical_bessel_j0""",
    "have no rule": "as_strided_scatter resize_ resize_as_ to_sparse nn.functional.linear_cross_entropy.chunked",
}
REASONS = {name: words for words, names in REFUSALS.items() for name in names.split()}


def is_comparable(entry):
    """Some need a GPU, one reads outside its tensor, and the samples of `bincount` exceed their `minlength`."""
    return not opinfo.name_of(entry).startswith(("jiterator", "as_strided.partial_views", "bincount"))


def cases_of(entry, most):
    name, dtypes = opinfo.name_of(entry), entry.supported_dtypes("cpu")
    dtype = next((dtype for dtype in (torch.float32, torch.int64, torch.bool) if dtype in dtypes), None)
    for place, sample in opinfo.samples_of(entry, dtype, most) if dtype else ():
        try:
            yield opinfo.prepare(entry, f"sample {place}", sample)
        except Exception as error:
            if name not in REASONS or REASONS[name] not in str(error):
                raise AssertionError(f"{name}, sample {place}, was refused") from error


@pytest.mark.parametrize("part", range(PARTS))
def test_opinfo(part, exhaustive, monkeypatch):
    from torch.testing._internal import common_methods_invocations as table

    # The table seeds each random op, which `forward` may not do. Of those only shapes and dtypes are compared.
    monkeypatch.setattr(table, "wrapper_set_seed", lambda op, *args, **kwargs: op(*args, **kwargs))
    entries = list(filter(is_comparable, table.op_db))[part::PARTS]
    cases = [case for entry in entries for case in cases_of(entry, 3 if exhaustive else 1)]
    assert len(cases) > 0.8 * len(entries)
    wrong = []
    for start in range(0, len(cases), CASES_PER_GRAPH):
        some = cases[start : start + CASES_PER_GRAPH]
        for case, found in zip(some, opinfo.run(some)):
            difference = repr(found) if isinstance(found, Exception) else case.difference(*found)
            wrong += [f"{case.name}, {case.label}: {difference}"] * bool(difference)
    assert not wrong
