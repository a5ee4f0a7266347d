"""The loop IR. It knows nothing of graphs, and nothing of LLVM.

Read `index` and `values` for the formula of one element, `stages` for what a kernel computes, `schedule` for
the steps that choose an order, and `lowering` for how those become `statements`. An emitter takes them as a
`routine`, whose sizes are arguments.
"""

from nnkit.loops.index import Index, as_index, clamped, extreme, flattened, unflattened, variable
from nnkit.loops.schedule import Schedule, Step
from nnkit.loops.stages import (
    Algorithm,
    Operand,
    Stage,
    Tensor,
    Write,
    stored,
    stretched,
    table,
    variables_in,
)
from nnkit.loops.statements import Loops
from nnkit.loops.values import (
    At,
    Expr,
    all_of,
    apply,
    checked,
    guarded,
    neutral,
    number,
    position,
    read_index,
    reduced,
    total,
    where,
    within,
)
