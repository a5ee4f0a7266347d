"""The rewrite engine, and the rules by family."""

from nnkit.passes.engine import Bounds, Veto, run_rules
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import RULES, Declined, Rule, rule
