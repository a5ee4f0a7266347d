"""From a piece of a graph to kernels.

Which nodes share one, and what it computes. No target is known here.
"""

from nnkit.backends.fusion.fuser import fuse
from nnkit.backends.fusion.group import Group, Start
from nnkit.backends.fusion.opening import why_no_formula
