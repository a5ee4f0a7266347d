"""From an algorithm and its schedule to statements."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from nnkit.loops.index import Index, as_index, bounds, extreme, flattened, is_within
from nnkit.loops.schedule import RANGE, UNROLLED, VECTOR, Schedule
from nnkit.loops.stages import CONSTANT, LOCAL, REGISTERS, Stage, Tensor, tensor
from nnkit.loops.statements import Block, Loops, Statement, branch, loop, store
from nnkit.loops.terms import Term, rewritten, substituted, walk
from nnkit.loops.values import At, Expr, all_of, apply, conditions, neutral, within
from nnkit.shapes import Size, ceil_div, product

Kinds = Mapping[Index, str]  # some loops, outermost first, and how each runs


@lru_cache(maxsize=1024)
def lowered(schedule: Schedule) -> Loops:
    return _Lowering(schedule).finish()


def nest(kinds: Kinds, guards: Sequence[Expr], body: Block) -> Block:
    """Loops around a body that runs only where the guards hold. Each is tested as far out as it can be."""
    if not kinds:
        return branch(all_of(guards), body)
    if at_once := [g for g in guards if g.variables.isdisjoint(kinds)]:
        return branch(all_of(at_once), nest(kinds, [g for g in guards if g not in at_once], body))
    (first, kind), *others = kinds.items()
    if RANGE not in kinds.values() and (whole := _whole_tile(kinds, guards)):
        fast = _nested(kinds, [g for g in guards if g not in whole], body)
        return branch(all_of(list(whole.values())), fast, _nested(kinds, guards, body))
    stop, rest = as_index(first.extent), []
    for guard in guards:
        if kind == RANGE and guard.variables.isdisjoint(dict(others)) and (limit := _limit(guard, first)):
            stop = extreme("min", stop, limit)
        else:
            rest.append(guard)
    return loop(kind, first, nest(dict(others), rest, body), stop)


def _nested(kinds: Kinds, guards: Sequence[Expr], body: Block) -> Block:
    """A tile's loops, with each guard just inside the last loop that it depends on."""
    for variable, kind in reversed(kinds.items()):
        body = loop(kind, variable, branch(all_of([g for g in guards if variable in g.variables]), body))
        guards = [guard for guard in guards if variable not in guard.variables]
    return body


def _is_rising(guard: Expr, loops: Any) -> bool:
    """Whether the guard can only stop holding as these loops go on."""
    if guard.op != "within" or not (ends := bounds(guard.args[1])) or ends[0] != 0:
        return False
    strides = [guard.args[1].stride(variable) for variable in loops]
    return all(isinstance(stride, int) and stride >= 0 for stride in strides)


def _limit(guard: Expr, variable: Index) -> Index | None:
    """The first step at which a guard fails, so that the loop can just stop there."""
    if not _is_rising(guard, [variable]):
        return None
    index, size = guard.operands
    stride = index.stride(variable)
    return (size - (index - variable * stride) + (stride - 1)) // stride


def _whole_tile(kinds: Kinds, guards: Sequence[Expr]) -> dict[Expr, Expr]:
    """Masks are slow. For each guard that needs one: the test for whether it holds in the whole tile."""
    lanes = {variable for variable, kind in kinds.items() if kind == VECTOR}
    last = {variable: as_index(variable.extent - 1) for variable in kinds}
    return {g: substituted(g, last) for g in guards if g.variables & lanes and _is_rising(g, kinds)}


class _Lowering:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.shared = schedule, schedule.shared
        self.levels: list[Block] = [()] * (len(self.shared) + 1)  # by the number of shared loops around
        self.setup: list[tuple[Tensor, Loops]] = []
        self.locals: dict[Tensor, tuple[Tensor, Callable[[At], At]]] = {}
        self.names = {each.name for each in schedule.algorithm.tensors}

    def finish(self) -> Loops:
        schedule, body = self.schedule, ()
        for stage in schedule.algorithm.stages:
            loops = schedule.loops_of(stage)
            kinds = {each: schedule.kind(each, stage) for each in loops if each not in self.shared}
            if stage is not schedule.algorithm.last:
                self.locals[stage.writes[0].tensor] = self.storage(stage.writes[0].tensor, kinds)
            self.place(loops, self.stage(stage, kinds))
        tails = [tail for tail in schedule.tails if tail.variables.issubset(self.shared)]
        for depth in range(len(self.shared), len(schedule.tasks), -1):
            variable = self.shared[depth - 1]
            own, tails = _partition(tails, {variable})
            body = nest({variable: RANGE}, own, self.levels[depth] + body)  # type: ignore[assignment]
        outermost = branch(all_of(tails), self.levels[len(schedule.tasks)] + body)
        return Loops(schedule.tasks, outermost, tuple(self.setup))

    def place(self, loops: Sequence[Index], block: Block) -> None:
        """Inside the last shared loop that it uses. Tasks share nothing, so each has its own copy."""
        used = [self.shared.index(each) + 1 for each in loops if each in self.shared]
        self.levels[max([len(self.schedule.tasks), *used])] += block

    def fresh(self, role: str, wish: str, dtype: Any, loops: Sequence[Index]) -> Tensor:
        while wish in self.names:
            wish += "_"
        self.names.add(wish)
        return tensor(role, wish, dtype, [each.extent for each in loops])

    def storage(self, local: Tensor, kinds: Kinds) -> tuple[Tensor, Callable[[At], At]]:
        """A stage's result needs room only for the loops that are not shared, and is laid out in their order."""
        outer, own, _ = local.source
        values = self.schedule.in_loops(own)
        axes: dict[Any, Size] = {}  # a loop over the outer axes, or the number of an axis of its own
        for variable in kinds:
            places = [place for place, value in enumerate(values) if variable in value.variables]
            for place in places:
                axes.pop(place, None)
                ends = bounds(values[place])
                axes[place] = ends[1] + 1 if ends and ends[0] == 0 else own[place].extent
            if self.schedule.origins[variable] in outer:
                axes[variable] = variable.extent

        def located(at: At) -> At:
            return tuple(axis if isinstance(axis, Index) else at[len(outer) + axis] for axis in axes)

        return tensor(LOCAL, local.name, local.dtype, list(axes.values())), located

    def in_loops(self, formula: Any) -> Any:
        def relocate(term: Term, inside: Callable[[Any], Any]) -> Term | None:
            if term.op == "load" and term.args[1] in self.locals:
                local, located = self.locals[term.args[1]]
                return Expr("load", local.dtype, local, located(inside(term.args[2])), inside(term.args[3]))
            return None

        formula = self.schedule.in_loops(formula)
        return rewritten(formula, relocate) if self.locals else formula

    def stage(self, stage: Stage, kinds: Kinds) -> Block:
        schedule = self.schedule
        guards = [tail for tail in schedule.tails if not tail.variables.isdisjoint(kinds)]
        reduced = [each for each in kinds if schedule.is_reduced(each, stage)]
        if not stage.reduction:
            return nest(kinds, guards, self.writes(stage, None))
        first = list(kinds).index(reduced[0])
        outer, inner = dict(list(kinds.items())[:first]), dict(list(kinds.items())[first:])
        inner_guards, outer_guards = _partition(guards, set(inner))
        return nest(outer, outer_guards, self.reduction(stage, outer, inner, inner_guards, set(reduced)))

    def writes(self, stage: Stage, result: Expr | None) -> Block:
        block: Block = ()
        for target, at, value in stage.writes:
            value = rewritten(value, lambda term, _: result if term is stage.reduction else None)
            at, value = self.in_loops((at, value))
            if target in self.locals:
                target, located = self.locals[target]
                at = located(at)
            block += store(target, at, value)
        return branch(all_of(self.in_loops(stage.guards)), block)

    def reduction(
        self, stage: Stage, outer: Kinds, inner: Kinds, guards: Sequence[Expr], reduced: set[Index]
    ) -> Block:
        """Clear a tile of results, run the reduction over all of it, then finish and store each."""
        assert stage.reduction
        dtype, combine, _, term = stage.reduction.args
        tile = {each: kind for each, kind in inner.items() if each not in reduced or kind == VECTOR}
        role = LOCAL if RANGE in tile.values() else REGISTERS
        sums = self.fresh(role, {"add": "sums", "mul": "products"}.get(combine, "best"), dtype, list(tile))
        so_far = sums.load(list(tile))
        ends, edges = _partition(guards, reduced)
        # A tile that hangs over the edge is computed whole, from zeros, so that its loop has no branches.
        overhang = [g for g in edges if inner[next(v for v in reversed(inner) if v in g.variables)] != RANGE]
        term, hints = self.packed(self.in_loops(term), {**outer, **inner}, len(outer))
        term = _kept_inside(term, overhang)
        fused = combine == "add" and term.op == "mul" and dtype.kind == "f"
        step = apply("fma", *term.operands, so_far) if fused else apply(combine, so_far, term)
        tested = [guard for guard in guards if guard not in overhang]
        results = {each: kind for each, kind in tile.items() if each not in reduced}
        lanes = tuple(each for each in tile if each in reduced)
        result = Expr("reduce", dtype, combine, lanes, so_far) if lanes else so_far
        return (
            *nest(tile, (), store(sums, list(tile), neutral(combine, dtype))),
            *_with_hints(inner, tested, store(sums, list(tile), step), hints),
            *nest(results, [g for g in guards if g not in ends], self.writes(stage, result)),
        )

    def packed(self, term: Expr, kinds: Kinds, outer: int) -> tuple[Expr, Block]:
        """The term with each part that reads only a packed tensor taken from its copy, and the prefetches."""
        hints: list[Statement] = []

        def replace(part: Term, _: Any) -> Term | None:
            if not isinstance(part, Expr):
                return part
            read = {load.args[1] for load in walk(part) if load.op == "load"}
            if len(read) != 1 or (source := read.pop()).name not in self.schedule.packed:
                return None
            value = _kept_inside(part, self.schedule.tails)
            loops = [each for each in self.schedule.order if each in value.variables]
            for_good = source.role == CONSTANT and all(isinstance(each.extent, int) for each in loops)
            own = [each for each in loops if for_good or each not in self.shared]
            copy = self.fresh(CONSTANT if for_good else LOCAL, f"{source.name}_packed", part.dtype, own)
            plain = {each: VECTOR if kinds.get(each) == VECTOR else RANGE for each in own}
            if for_good:
                tasks = tuple(own[:1]) if len(own) > 1 else ()
                rest = {each: kind for each, kind in plain.items() if each not in tasks}
                self.setup.append((copy, Loops(tasks, nest(rest, (), store(copy, own, value)))))
            else:
                self.place(loops, nest(plain, (), store(copy, own, value)))
            if for_good and source.name in self.schedule.prefetched:
                hints.extend(_next_panel(copy, own, kinds, outer))
            return copy.load(own)

        return (rewritten(term, replace) if self.schedule.packed else term), tuple(hints)


def _partition(guards: Sequence[Expr], loops: set[Index]) -> tuple[list[Expr], list[Expr]]:
    """The guards that depend on these loops, and the others."""
    return [g for g in guards if g.variables & loops], [g for g in guards if not g.variables & loops]


def _kept_inside(value: Expr, tails: Sequence[Expr]) -> Expr:
    """With a guard on each load that could leave its tensor where the tails do not hold."""

    def guard(term: Term, inside: Callable[[Any], Any]) -> Term | None:
        if term.op != "load":
            return None
        dtype, source, at, own = inside(term.args)
        axes = zip(at, source.shape, strict=True)
        loose = [i.variables for i, size in axes if not is_within(i, size) and within(i, size) not in own]
        needed, _ = _partition(tails, set().union(*loose))
        return Expr("load", dtype, source, at, conditions(*own, *needed))

    return rewritten(value, guard) if tails else value


def _next_panel(copy: Tensor, own: Sequence[Index], kinds: Kinds, outer: int) -> Block:
    """A panel is what one reduction reads. The passes over it each fetch an even share of the next."""
    around, inner = list(kinds)[:outer], list(kinds)[outer:]
    steps = [each for each in inner if kinds[each] == RANGE]
    passes = around[-1:] if around and around[-1] not in own else []
    counts = [each.extent for each in (*passes, *steps)]
    if not steps or not all(isinstance(count, int) and count for count in counts):
        return ()
    panel = product(each.extent for each in own if each in inner)
    start = flattened([0 if each in inner else each for each in own], copy.shape) + panel
    done = flattened((*passes, *steps), counts)
    return (Statement("prefetch", copy, start + done * ceil_div(panel, product(counts))),)


def _with_hints(kinds: Kinds, guards: Sequence[Expr], body: Block, hints: Block) -> Block:
    """`nest`, with the hints inside the last loop that is neither unrolled nor a vector."""
    loops = list(kinds.items())
    count = max(
        (place + 1 for place, (_, kind) in enumerate(loops) if kind not in (UNROLLED, VECTOR)), default=0
    )
    inner_guards, outer_guards = _partition(guards, set(dict(loops[count:])))
    return nest(dict(loops[:count]), outer_guards, hints + nest(dict(loops[count:]), inner_guards, body))
