"""From a graph to a program: optimise, place, rewrite for each backend, add copies, and cut into tasks."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

from nnkit.backends import Backend, Context
from nnkit.backends.function import NodeRunner
from nnkit.backends.registry import default_backend
from nnkit.errors import InputError
from nnkit.ir import Graph, Node, find_op
from nnkit.ir.collector import collector_paused
from nnkit.ir.usable import runnable
from nnkit.passes import presets, run_rules
from nnkit.passes.target.inference import remove_stop_gradient
from nnkit.runtime.costs import Costs
from nnkit.runtime.engine import Engine
from nnkit.runtime.executors import EXECUTORS
from nnkit.runtime.feeds import example_sizes
from nnkit.runtime.fence import Judge, fenced
from nnkit.runtime.heft import Choice, Forecast, able_backends, place_by_heft
from nnkit.runtime.measure import Bench
from nnkit.runtime.options import Options, require_choice, resolve_backends
from nnkit.runtime.pin_keys import PinKeys
from nnkit.runtime.pins import Pins
from nnkit.runtime.placement import Candidates, NoBackendError, Placement, Placements, place_manually
from nnkit.runtime.planners import PLANNERS, plan
from nnkit.runtime.profile import Event, event
from nnkit.runtime.program import Program
from nnkit.runtime.targeting import retarget, settle
from nnkit.runtime.transfers import insert_transfers
from nnkit.runtime.tuning import Tuner

SCHEDULERS = ("manual", "heft")
MOST_THREADS = 1024
_EXPECTED_SIZE = 128


@collector_paused()
def compile(
    graph: Graph,
    *,
    backend: str | Backend | Sequence[str | Backend] | None = None,
    optimize: bool = True,
    passes: Any = None,
    skip: Iterable[Any] = (),
    strategy: str = "saturate",
    pin: Mapping[Any, str | Backend] | None = None,
    scheduler: str = "manual",
    costs: Costs | str | os.PathLike[str] | None = None,
    sizes: Mapping[str, int] | None = None,
    executor: str = "linear",
    planner: str = "wic",
    exact: bool = True,
    precision: str = "float32",
    tune: bool | str | os.PathLike[str] = False,
    jit_after: int | None = None,
    mesh: Any = None,
    shard: Mapping[str, Any] | None = None,
    threads: int | None = None,
    schedules: Mapping[Any, Any] | None = None,
    unfused: bool | Iterable[Any] = (),
) -> Program:
    """Optimise a graph, place its nodes on backends, and return a program to call.

    `backend` lists `native`, `xla`, `numpy`, `opencl` or your own in order of preference. By default it is
    `native`, with XLA for what that declines, or XLA alone where JAX has a GPU. `pin` maps nodes, ops, scopes
    or groups to backends. `optimize=False` runs just the nodes given. `schedules` and `unfused` change
    native kernels. See `docs/backends.md` and `docs/kernels.md`.
    """
    if backend is None:
        others = {name: given for name, given in locals().items() if name != "backend"}
        first = "xla" if mesh is not None else default_backend()
        with suppress(NoBackendError):  # XLA is left out while it is not needed, and JAX is not imported
            return compile(backend=first, **others)
        return compile(backend=[first, "xla", "numpy"], **others)
    graph = runnable(graph, "compile")
    require_choice("scheduler", scheduler, SCHEDULERS)
    require_choice("executor", executor, EXECUTORS)
    require_choice("planner", planner, PLANNERS)
    require_choice("precision", precision, ("float32", "tf32", "bfloat16"))
    if not (jit_after is None or (isinstance(jit_after, int) and jit_after >= 0)):
        raise InputError(f"jit_after= must be a number of calls, such as 2, not {jit_after!r}.")
    if not isinstance(optimize, bool) or (passes is not None and not optimize):
        raise InputError(
            "optimize= is True or False. To choose among the passes, leave it on and use passes=."
        )
    if not isinstance(costs, Costs | str | os.PathLike | None):
        raise InputError(f"costs= must be program.costs or the path of a saved table, not {costs!r:.60}.")
    if not isinstance(tune, bool | str | os.PathLike) or (tune and not optimize):
        raise InputError("tune= is True or the path of a cache, and needs optimize=True.")
    if not (threads is None or (type(threads) is int and 1 <= threads <= MOST_THREADS)):
        raise InputError(f"threads= must be a whole number from 1 to {MOST_THREADS}, not {threads!r}.")
    if not isinstance(schedules, Mapping | None):
        raise InputError(f"schedules= must be a dict by node name, not {type(schedules).__name__}.")
    backends, order, pins = resolve_backends(graph, backend, pin or {}, mesh, shard or {}, threads)
    target_rules = {name: each.rules(exact) if optimize else [] for name, each in backends.items()}
    chosen = [remove_stop_gradient, *presets.select(passes)] if optimize else []
    skipped = {rule.name for rule in presets.select(skip or [])}  # the backends' rules are registered by now
    devices = max(each.device_count for each in backends.values())
    options = Options(
        backends,
        order,
        pins,
        rules=[rule for rule in chosen if rule.name not in skipped],
        target_rules={
            name: [r for r in rules if r.name not in skipped] for name, rules in target_rules.items()
        },
        strategy=strategy,
        kept_values=frozenset(map(str, shard or ())),
        scheduler=scheduler,
        costs=costs if isinstance(costs, Costs | None) else Costs.load(costs),
        sizes=example_sizes(graph, sizes, batch=devices) if sizes or devices > 1 else {},
        expected_sizes=cache(partial(_expected_sizes, graph, sizes)),
        executor=executor,
        planner=planner,
        exact=exact,
        precision=precision,
        jit_after=jit_after or 1,
        ops={node.op: op for node in graph.walk() if (op := find_op(node.op)) and not op.core},
    )
    if not tune:
        return _with_choices(_compile(graph, options, strict=True), unfused, schedules or {})
    tuner = Tuner(tune, example_sizes(graph, sizes), partial(compile, backend="xla:cpu", optimize=False))
    steered = {name: tuner.steer(rules) for name, rules in options.target_rules.items()}
    program = _compile(graph, dataclasses.replace(options, target_rules=steered), strict=True)
    return _with_choices(program, unfused, schedules or {}, tuner)


def _with_choices(
    program: Program, unfused: Any, schedules: Mapping[Any, Any], tuner: Tuner | None = None
) -> Program:
    """Kernels are made when they are first needed, so these come in time."""
    alone = program.kernels.unfused_nodes(unfused or False)
    for context in program.contexts.values():
        context.unfused.update(alone)
    for stage in program.kernels.stages if tuner else ():
        tuner.reschedule(stage)  # type: ignore[union-attr]
    program.kernels.reschedule(schedules)
    return dataclasses.replace(program, tuning=tuner.finish()) if tuner else program


def _expected_sizes(graph: Graph, sizes: Mapping[str, int] | None) -> Mapping[str, int]:
    with suppress(InputError):  # if the search finds none, a guess will do
        return example_sizes(graph, sizes, other=_EXPECTED_SIZE)
    return {}


def _compile(source: Graph, options: Options, strict: bool = False) -> Program:
    pins = Pins(options.pins)
    candidates = Candidates(_contexts(options), options.order, pins)
    keys, guard = PinKeys(source, candidates), _guard(pins, options.kept_values)
    rules = [fenced(rule, guard) if guard else rule for rule in options.rules]
    graph = keys.optimised(
        lambda: run_rules(source, rules, options.strategy) if rules else source,
        lambda graph: retarget(graph, place_manually(graph, candidates), options.target_rules, guard)[0],
    )
    for context in candidates.contexts.values():
        context.graph = graph
    placed, costs = _schedule(graph, candidates, options)
    targeted, owners = retarget(graph, placed, options.target_rules, guard)
    keys.mark_the_rest(targeted, with_groups=strict)
    engine, placement = _assemble(targeted, owners, candidates, options)
    if strict:
        keys.refuse_unknown(engine.graph)
    choice = {node: placed[node.name].backend for node in graph.nodes} if costs else {}
    return Program(
        source,
        graph,
        engine.graph,
        placement,
        candidates.contexts,
        costs,
        engine,
        options.sizes,
        partial(_predict, graph if costs else None, choice, costs, engine.parallel),
        partial(_variant, dataclasses.replace(options, costs=costs, pins=pins.backends), placement),
    )


def _schedule(
    graph: Graph, candidates: Candidates, options: Options
) -> tuple[dict[str, Placement], Costs | None]:
    if options.scheduler == "manual":
        return place_manually(graph, candidates), options.costs
    bench = Bench(graph, example_sizes(graph, options.sizes), options.backends, partial(_trial, options))
    able = able_backends(graph, candidates)
    costs = bench.complete(options.costs, able) if options.costs else bench.measure(able, options.order)
    forecast = Forecast(graph, costs, bench.sizes, parallel=options.executor == "parallel")
    # A table that the user gave is followed, so that the same table always gives the same program.
    return place_by_heft(forecast, candidates, (lambda *_: True) if options.costs else bench.pays), costs


def _assemble(
    graph: Graph, owners: Mapping[str, Placement], candidates: Candidates, options: Options
) -> tuple[Engine, Placements]:
    contexts = candidates.contexts
    graph, placed = insert_transfers(graph, settle(graph, owners, candidates), contexts)
    for node in graph.nodes:
        contexts[placed[node.name].backend].nodes.append(node)
    engine = Engine(graph, placed, contexts, options.executor, options.planner)
    for task in engine.tasks:
        if isinstance(task.runner, NodeRunner) and not task.runner.symbols:
            task.runner.configured({})
    return engine, Placements(graph, placed)


def _contexts(options: Options) -> dict[str, Context]:
    shared: dict[str, Any] = {
        "warnings": set(),
        "uploads": options.uploads,
        "expected_sizes": options.expected_sizes,
        "plan_memory": partial(plan, options.planner),
    }
    return {
        name: Context(each, options.ops, options.exact, options.precision, options.jit_after, **shared)
        for name, each in options.backends.items()
    }


def _trial(options: Options, graph: Graph, choice: Choice) -> Engine:
    """The graph with each node on the backend chosen for it, and only the backends' own rewrites."""
    options = dataclasses.replace(options, jit_after=1)
    candidates = Candidates(_contexts(options), options.order, Pins({}))
    for context in candidates.contexts.values():
        context.graph = graph
    placed = {node.name: Placement(node.name, backend, "") for node, backend in choice.items()}
    return _assemble(*retarget(graph, placed, options.target_rules), candidates, options)[0]


def _variant(options: Options, placement: Placements, graph: Graph, from_source: bool) -> Engine:
    """A program's graph with other outputs: the one that it was given, or the one that it runs."""
    if from_source:
        return _compile(graph, options)._engine
    as_it_is = dataclasses.replace(options, target_rules=dict.fromkeys(options.backends, ()))
    return _trial(as_it_is, graph, {node: placement[node].backend for node in graph.nodes})


def _predict(
    graph: Graph | None, choice: Choice, costs: Costs | None, parallel: bool, sizes: Mapping[str, int]
) -> tuple[Event, ...]:
    if graph is None or costs is None:
        return ()
    spans = Forecast(graph, costs, sizes, parallel).timeline(choice).items()
    return tuple(event(n.name, on, "", start, end - start, [n], sizes) for n, (on, start, end) in spans)


def _guard(pins: Pins, kept_values: frozenset[str]) -> Judge | None:
    """What keeps rewrites from undoing the user's pins and shardings, if there are any."""

    def judge(root: Node, taken: Sequence[Node], added: Sequence[Node]) -> str | None:
        before, after = ({v.name for n in nodes for v in (*n.inputs, *n.outputs)} for nodes in (taken, added))
        lost = kept_values.intersection(before - after - {value.name for value in root.outputs if added})
        return f"{min(lost)!r} is sharded" if lost else pins.objection(root, taken, added)

    return judge if pins.backends or kept_values else None
