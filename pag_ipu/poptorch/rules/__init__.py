"""The table from ATen ops to ours. An op that is not in it goes through torch's decomposition, if it has one."""

from pag_ipu.poptorch.rules import elementwise, layers, shapes
from pag_ipu.poptorch.rules.table import RULES, Rule, register_rule

__all__ = ["RULES", "Rule", "elementwise", "layers", "register_rule", "shapes"]
