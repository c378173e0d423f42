"""The table from ATen ops to ours. An op that is not in it goes through torch's decomposition, if it has one."""

from pag_ipu.poptorch.rules import (  # noqa: F401
    backward,
    bits,
    checks,
    complex_numbers,
    elementwise,
    indexing,
    layers,
    linalg,
    pools,
    products,
    reductions,
    refusals,
    resampling,
    sampling,
    scattering,
    shapes,
    sorting,
    special,
    torch_2_0,
)
from pag_ipu.poptorch.rules.table import RULES, Rule, decompositions, refusal, register_rule, rule_for

__all__ = ["RULES", "Rule", "decompositions", "refusal", "register_rule", "rule_for"]
