"""Passes: switch and reorder rules, step through what they did, ask why one declined, and verify."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from nnkit import diagnose
from nnkit.errors import GraphError
from nnkit.ir import Graph
from nnkit.passes import presets
from nnkit.passes.engine import STRATEGIES
from nnkit.passes.rule import RULES, USER, Rule
from nnkit.view.histories import step_overlay, step_text
from nnkit.view.labels import count
from nnkit.view.markup import Markup, join, tag
from nnkit.view.overlay import Overlay
from nnkit.view.parts import Item
from nnkit.view.results import as_html
from nnkit.widgets.form import Form, line_up, option_box
from nnkit.widgets.panels.panel import Panel, Scene, Selection, bodies, node_count
from nnkit.widgets.state import State, by_name


class Passes(Panel):
    doing = "Optimising"

    def scene(self, state: State) -> Scene:
        graph, position = state.graph, _position(state, state.graph)
        steps, overlay, below = graph.history.steps, Overlay(), None
        if position > len(steps):
            title, text = "The result", f"{node_count(state.source):,} → {count(node_count(graph), 'node')}"
        elif position:
            step = steps[position - 1]
            title, text = f"Step {position} of {len(steps)}", repr(step)
            graph, overlay, below = step.after, step_overlay(step), step_text(step)
        else:
            graph = steps[0].before
            title, text = "The start", count(node_count(graph), "node")
        caption = tag("p", "", tag("b", "", f"{title}: "), text)
        return Scene(graph, overlay, join(caption, _verdict(state)), below or as_html(state.graph.history))

    def controls(self, form: Form, state: State, scene: Scene, selection: Selection) -> Markup:
        fired = Counter[str]() if scene.error else _fired(state.graph) - _fired(state.source)
        settings = _rule_list(form, state, fired), form.setting(state, "strategy", STRATEGIES, "Optimising")
        if scene.error:
            return join(settings)
        graph = state.graph
        position, last = _position(state, graph), len(graph.history) + 1
        buttons = line_up(
            form.button("‹ Earlier", "Drawing", lambda state, _: _moved(state, graph, by=-1)),
            form.button("Later ›", "Drawing", lambda state, _: _moved(state, graph, by=1)),
            form.button("Verify", "Verifying", lambda state, _: state.choosing(verified=state.settings)),
        )
        history = form.slider(
            "history", position, last, "Drawing", lambda state, to: _moved(state, graph, to)
        )
        return join(settings, history, buttons, scene.beside, _misses(graph, selection))


def _outcome(state: State) -> tuple[Any, ...]:
    """What decides the graph. A place in its history holds only while this does."""
    return state.rules, state["strategy"]


def _position(state: State, graph: Graph) -> int:
    """0 is the start, then comes one for each step, and last the result."""
    outcome, position = state.choices.get("position", (None, 0))
    last = len(graph.history) + 1
    return min(position, last) if outcome == _outcome(state) and last > 1 else last


def _moved(state: State, graph: Graph, to: int | None = None, by: int = 0) -> State:
    start = _position(state, graph) if to is None else to
    return state.choosing(position=(_outcome(state), min(max(start + by, 0), len(graph.history) + 1)))


def _verdict(state: State) -> Markup | None:
    if state.choices.get("verified") is not state.settings:
        return None
    needs = state.graph, state.feeds
    state.once("verified", lambda: diagnose.verify(state.source, *needs), *needs)
    return tag("p", "", "✓ Verified: the outputs are the same before and after.")


def _fired(graph: Graph) -> Counter[str]:
    graphs = graph, *(body for _, body in bodies(graph))
    return Counter(rewrite.rule for each in graphs for rewrite in each.history.rewrites)


def _misses(graph: Graph, selection: Selection) -> Markup:
    if isinstance(selection, Item) and selection.node:
        with suppress(GraphError):  # such as a node from before lowering, which no rule has seen
            misses = as_html(graph.history.why_not(selection.name))
            return tag("div", "nk-misses", tag("h5", "", "Rules that looked at this node"), misses)
    return tag("p", "nk-dim", "Click a node to see why rules left it alone.")


def _rule_list(form: Form, state: State, fired: Counter[str]) -> Markup:
    """The chosen rules in their order, then the others. Built-in rules that do nothing here are idle."""
    listed = {rule.name: rule for rule in presets.select(state["passes"])}
    others = *presets.select(list(presets.PRESETS)), *(r for r in RULES.values() if r.family == USER)
    rules = listed | {rule.name: rule for rule in others if rule.name not in listed}
    running = {rule.name for rule in state.rules}
    movable = [rule for rule in state.rules if fired[rule.name] or rule.family == USER]

    def arrow(rule: Rule, sign: str, when: str, by: int) -> Markup:
        can_move = rule in movable and movable.index(rule) + by in range(len(movable))
        change = partial(_reordered, [each.name for each in movable], rule.name, by) if can_move else None
        name = f"Run {rule.name} {when}"
        return form.button(sign, "Optimising", change, name, title=name, aria_label=name)

    def row(name: str, rule: Rule) -> Markup:
        is_idle = (
            running and not fired[name] and rule.family != USER and (name in running) == (name in listed)
        )
        return tag(
            "div",
            "nk-idle" if is_idle else "",
            form.switch(name, name in running, "Optimising", partial(_switched, name)),
            tag("span", "nk-dim", fired[name] or None),
            None if is_idle else [arrow(rule, "▲", "earlier", -1), arrow(rule, "▼", "later", 1)],
            title=rule.description,
            data_key=name,
        )

    rows = [row(name, rule) for name, rule in rules.items()]
    note = tag("p", "nk-dim", "No rule changes this graph.", hidden="" if fired else None)
    return tag(
        "div", "nk-rules", tag("div", "nk-rule-list", note, rows), option_box("list the idle rules too")
    )


def _entries(passes: Any) -> list[Any]:
    return ["default"] if passes is None else passes if isinstance(passes, list) else [passes]


def _switched(name: str, state: State, on: bool) -> State:
    if state["optimize"] is False:
        return state.changed(optimize=None, passes=[name], skip=None) if on else state
    entries = _entries(state["passes"])
    skipped = [rule.name for rule in presets.select(state["skip"]) if rule.name != name]
    if not on:
        return state.changed(skip=[*skipped, name])
    if all(rule.name != name for rule in presets.select(entries)):
        return state.changed(passes=[*entries, name], skip=skipped or None)
    return state.changed(skip=skipped or None)


def _reordered(movable: list[str], name: str, by: int, state: State, _: Any) -> State:
    """A rule runs where it is first listed, so naming a few before the presets puts them in any order."""
    order = [rule for rule in state.rules if rule.name in movable]
    place = [rule.name for rule in order].index(name)
    order.insert(max(place + by, 0), order.pop(place))
    entries = _entries(state["passes"])
    groups = [entry for entry in entries if isinstance(entry, str) and entry not in RULES]
    rest = [entry for entry in entries if entry in groups or entry not in by_name(presets.select(groups))]
    lists = (list(dict.fromkeys([*by_name(order[:n]), *rest])) for n in range(len(order) + 1))
    passes = next(each for each in lists if [rule for rule in presets.select(each) if rule in order] == order)
    return state.changed(passes=None if passes == ["default"] else passes)
