"""Passes: switch and reorder rules, step through what they did, ask why one declined, and verify."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import anywidget
import ipywidgets as w
import traitlets

from nnkit import diagnose
from nnkit.errors import GraphError
from nnkit.ir import Graph
from nnkit.passes import presets
from nnkit.passes.engine import STRATEGIES
from nnkit.passes.rule import RULES, USER
from nnkit.view.histories import step_overlay, step_text
from nnkit.view.labels import count
from nnkit.view.markup import asset, tag
from nnkit.view.parts import Item
from nnkit.view.results import as_html
from nnkit.widgets.panel import Panel, Scene, button, line_up, write
from nnkit.widgets.state import State

if TYPE_CHECKING:
    from nnkit.widgets.workbench import Workbench


class RuleList(anywidget.AnyWidget):
    _esm = str(asset("rules.js", package=__package__))
    rules = traitlets.List[Any]().tag(sync=True)


class Passes(Panel):
    title = "Passes"

    def __init__(self, bench: Workbench) -> None:
        super().__init__(bench)
        self.graph: Graph | None = None  # the one whose history is on show
        self.position = 0  # 0 is the start, then one per step, and last the result
        self.rules = RuleList()
        self.rules.on_msg(lambda _, message, __: self._edit(**message))
        self.strategy = self.menu("strategy", STRATEGIES, "Optimising")
        self.scrubber = self.watch(w.IntSlider(description="history", readout=False), self._go)
        self.caption, self.verdict, self.misses = w.HTML(), w.HTML(), w.HTML()
        steps = line_up(
            button("‹ Earlier", lambda: self._go(self.position - 1)),
            button("Later ›", lambda: self._go(self.position + 1)),
            button("Verify", lambda: bench.request("Verifying", self._verify)),
        )
        self.box.children = (
            self.rules,
            self.strategy,
            self.scrubber,
            steps,
            self.caption,
            self.verdict,
            self.misses,
        )

    def scene(self, state: State) -> Scene:
        graph, steps = state.graph, state.graph.history.steps
        if graph is not self.graph:
            self.graph, self.position = graph, len(steps) + 1
            write(self.verdict)
        if not steps or self.position > len(steps):
            sizes = f"{len(state.source.nodes):,} → {count(len(graph.nodes), 'node')}"
            write(self.caption, tag("p", "", tag("b", "", "The result: "), sizes))
            return Scene(graph, below=as_html(graph.history))
        if not self.position:
            write(
                self.caption,
                tag("p", "", tag("b", "", "The start: "), count(len(steps[0].before.nodes), "node")),
            )
            return Scene(steps[0].before, below=as_html(graph.history))
        step = steps[self.position - 1]
        write(self.caption, tag("p", "", tag("b", "", f"Step {self.position} of {len(steps)}: "), repr(step)))
        return Scene(step.after, step_overlay(step), step_text(step))

    def sync(self, state: State) -> None:
        if not state.has("graph"):
            return
        listed = {rule.name: rule for rule in presets.select(state["passes"])}
        running = {rule.name for rule in presets.select(state["passes"], state["skip"] or ())}
        fired = Counter(r.rule for r in state.graph.history.rewrites[len(state.source.history.rewrites) :])
        self.rules.rules = [
            {
                "name": name,
                "description": rule.description,
                "on": name in running,
                "fired": fired[name],
                "notable": bool(fired[name])
                or rule.family == USER
                or (name in listed and name not in running)
                or not running,
            }
            for name, rule in (
                listed | {name: rule for name, rule in RULES.items() if name not in listed}
            ).items()
        ]
        self.rules.send({})  # after a refused change the list is the same, but a box must flip back
        self.strategy.value = state["strategy"] or STRATEGIES[0]
        self.scrubber.max = len(state.graph.history) + 1
        self.scrubber.value = self.position

    def selected(self) -> None:
        part, content = (
            self.bench.canvas.selection,
            tag("p", "nk-dim", "Click a node to see why rules left it alone."),
        )
        if isinstance(part, Item) and part.node and self.graph:
            with suppress(GraphError):  # such as a node from before lowering, which no rule has seen
                misses = as_html(self.graph.history.why_not(part.name))
                content = tag(
                    "div",
                    "nk-misses",
                    tag("h5", "", "Rules that looked at this node"),
                    misses,
                )
        write(self.misses, content)

    def _go(self, position: int) -> None:
        def move(state: State) -> None:
            self.position = min(max(position, 0), len(state.graph.history) + 1)

        self.bench.request("Drawing", move, "history")

    def _edit(self, name: str, on: bool = True, past: str | None = None) -> None:
        def change(state: State) -> dict[str, Any]:
            listed = presets.select(state["passes"])
            names = [rule.name for rule in listed]
            if past:
                listed.insert(names.index(past), listed.pop(names.index(name)))
                return {"passes": listed}
            skipped = [rule.name for rule in presets.select(state["skip"] or ()) if rule.name != name]
            if name in names:
                return {"skip": (skipped if on else [*skipped, name]) or None}
            chosen = "default" if state["passes"] is None else state["passes"]
            return {
                "passes": [*(chosen if isinstance(chosen, list | tuple) else [chosen]), name],
                "skip": skipped or None,
            }

        self.bench.request("Optimising", change)

    def _verify(self, state: State) -> None:
        write(self.verdict)
        diagnose.verify(state.source, state.graph, state.feeds)
        write(self.verdict, tag("p", "", "✓ Verified: the outputs are the same before and after."))
