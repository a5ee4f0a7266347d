"""The rewrite engine, and the rules by family."""

from nnkit.passes.engine import run_rules
from nnkit.passes.neighbourhood import Neighbourhood
from nnkit.passes.rule import RULES, Declined, Rule, rule
