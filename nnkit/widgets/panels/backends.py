"""Backends: pin nodes, choose how they are scheduled and planned, and see what came of it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from functools import cache, partial
from typing import Any

from nnkit.ir import OPS, Node
from nnkit.runtime import EXECUTORS, PLANNERS, SCHEDULERS, Program, available_backends
from nnkit.view.kernels import kernels_overlay, kernels_table
from nnkit.view.labels import clip, count
from nnkit.view.markup import Markup, code, join, table, tag
from nnkit.view.parts import Item
from nnkit.view.programs import placement_table, profile_figures, program_overlay, time_coloring
from nnkit.view.results import as_html
from nnkit.widgets.form import Form, line_up, menu_field
from nnkit.widgets.panels.panel import Panel, Scene, Selection, node_count
from nnkit.widgets.state import Request, State

_RESULTS = "reasons", "kernels", "timeline", "memory plan", "generated code"
_AUTOMATIC = "default"
_MOST_CODE = 40_000  # characters

backend_names = cache(available_backends)  # looking for devices takes a while


class Backends(Panel):
    doing = "Compiling"

    def scene(self, state: State) -> Scene:
        backend_names()
        program, result = state.program, state.choices.get("result")
        overlay = program_overlay(program)
        by_kernel = kernels_overlay(program.kernels).colorings if program.kernels else {}
        colorings = {**overlay.colorings, **by_kernel}
        if result == "timeline":
            colorings = {"time": time_coloring(state.profile), **colorings}
        elif result in ("kernels", "generated code"):
            colorings = {**by_kernel, **colorings}
        overlay = dataclasses.replace(overlay, colorings=colorings)
        copies = f"{len(overlay.titles)} {'copy' if len(overlay.titles) == 1 else 'copies'}"
        kernels = f"{count(len(program.kernels), 'kernel')}, " if program.kernels else ""
        summary = f"{_shares(program)}; {count(len(program.stages), 'stage')}, {kernels}{copies}"
        return Scene(program.graph, overlay, tag("p", "", summary), _result(state, result), state.fed_sizes)

    def controls(self, form: Form, state: State, scene: Scene, selection: Selection) -> Markup:
        orders, targets = _orders(state), _targets(state)
        subjects = {} if scene.error else _subjects(state, selection)
        texts = {kind: text for kind, (text, _) in subjects.items()} or {"": "click a node or a group"}

        def pin(state: State, fields: dict[str, str]) -> State:
            key = subjects[fields["pin"]][1]
            return state.changed(pin={**_without(state, key), key: targets[fields["to"]]})

        def order(state: State, label: str) -> State:
            return state.changed(backend=orders[label])

        def show(state: State, result: str) -> State:
            return state.choosing(result=result, code_of=_first_node(selection))

        return join(
            form.menu("backend", orders, _label(state["backend"]), "Compiling", order),
            form.setting(state, "scheduler", SCHEDULERS, "Scheduling"),
            form.setting(state, "executor", EXECUTORS, "Compiling"),
            form.setting(state, "planner", PLANNERS, "Planning"),
            menu_field("pin", texts),
            menu_field("to", {name: name for name in targets}, "numpy"),
            line_up(
                form.button("Pin", "Compiling", pin if subjects else None),
                form.button("Clear pins", "Compiling", _unpinned if state["pin"] else None),
            ),
            form.menu("show", _RESULTS, state.choices.get("result", _RESULTS[0]), "Working", show),
            scene.beside,
            _pin_list(form, state),
        )

    def clicked(self, state: State, selection: Selection) -> Request | None:
        if state.choices.get("result") != "generated code":
            return None
        return Request(
            "Generating code", lambda state: state.choosing(code_of=_first_node(selection)), "code"
        )


def _shares(program: Program) -> str:
    shares = Counter(dict.fromkeys(program.backends, 0))
    for node in program.graph.nodes:
        shares[program.placement[node].backend] += 1 + sum(map(node_count, node.subgraphs))
    return ", ".join(f"{nodes:,} on {name}" for name, nodes in shares.items())


def _result(state: State, result: str | None) -> Markup:
    program = state.program
    match result:
        case "kernels":
            return kernels_table(program.kernels)
        case "timeline":
            return profile_figures(state.profile)
        case "memory plan":
            return as_html(program.memory_at(**state.fed_sizes))
        case "generated code":
            return _code_of(state, state.choices["code_of"])
    return placement_table(list(program.placement.values()))


def _code_of(state: State, name: str) -> Markup:
    program = state.program
    if all(node.name != name for node in program.graph.walk()):
        return tag("p", "nk-dim", "Click a node to see the code that runs it.")
    source = program.source(name, **state.fed_sizes)
    if source is None:
        backend = program.placement[name].backend
        how = "has no kernel of its own" if backend == "native" else "is a library call"
        return tag("p", "", f"{name} {how} on {backend}.")
    listing = tag("pre", "", source[:_MOST_CODE], "\n…" * (len(source) > _MOST_CODE))
    if name in program.kernels:
        return join(
            as_html(program.kernels[name]), tag("details", "", tag("summary", "", "LLVM IR"), listing)
        )
    return join(tag("h5", "", "The code that runs ", code(name)), listing)


def _first_node(selection: Selection) -> str | None:
    return selection.own_nodes[0].name if selection and selection.own_nodes else None


def _listed(backend: Any) -> list[Any]:
    return list(backend) if isinstance(backend, list | tuple) else [backend] if backend else []


def _name(thing: Any) -> str:
    return str(getattr(thing, "name", thing))


def _label(backend: Any) -> str:
    return ", then ".join(map(_name, _listed(backend))) or _AUTOMATIC


def _orders(state: State) -> dict[str, Any]:
    """Each backend alone, and with another after it for what it declines."""
    names = _targets(state).values()
    pairs = [[first, "xla"] for first in names if first not in ("xla", "numpy")]
    return {_label(order): order for order in (None, *names, *pairs, ["xla", "numpy"], state["backend"])}


def _targets(state: State) -> dict[str, Any]:
    """The machine's backends and the user's own, by name."""
    own = *_listed(state["backend"]), *(state["pin"] or {}).values()
    return {_name(backend): backend for backend in (*backend_names(), *own)}


def _subjects(state: State, part: Selection) -> dict[str, tuple[str, str | Node]]:
    """What can be pinned from a selection: the words for each, and its key in `pin=`."""
    if part is None or not part.own_nodes:
        return {}
    name = clip(part.name, 24, keep_end=True)
    if not (isinstance(part, Item) and part.node):
        return {"group": (f"all of {name}", part.name)}
    subjects = {"node": (f"the node {name}", _key(state, part.node))}
    if not part.nesting:  # the pin of an op does not look inside control flow
        subjects["op"] = f"every {part.node.op}", part.node.op
    if scope := "/".join(part.node.scope):
        subjects["scope"] = f"the scope {clip(scope, 24, keep_end=True)}", scope
    return subjects


def _key(state: State, node: Node) -> str | Node:
    """A name that is also an op's would pin them all. The code can name a node of the graph as given."""
    if node.name not in OPS:
        return node.name
    twins = (old for old in state.source.nodes if (old.name, old.op) == (node.name, node.op))
    return next((old for old in twins if old.outputs == node.outputs and old.inputs == node.inputs), node)


def _without(state: State, key: str | Node) -> dict[Any, Any]:
    """Each compilation makes its nodes anew, so they are told apart by name."""
    pins = (state["pin"] or {}).items()
    return {old: to for old, to in pins if (type(old), _name(old)) != (type(key), _name(key))}


def _unpinned(state: State, _: Any, key: str | Node | None = None) -> State:
    return state.changed(pin=None if key is None else _without(state, key) or None)


def _pin_list(form: Form, state: State) -> Markup | None:
    def row(key: str | Node, backend: Any) -> tuple[Any, ...]:
        name = f"Unpin {'the node ' * isinstance(key, Node)}{_name(key)}"
        remove = form.button("×", "Compiling", partial(_unpinned, key=key), name, title=name, aria_label=name)
        return code(clip(_name(key), 30, keep_end=True)), f"→ {_name(backend)}", remove

    rows = [row(*pin) for pin in (state["pin"] or {}).items()]
    return tag("div", "nk-pins", tag("h5", "", "Pins"), table((), rows)) if rows else None
