"""Results that show themselves in a notebook, without knowing who draws them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, Protocol


class Painter(Protocol):
    def draw(self, subject: Any, **options: Any) -> Any: ...

    def mimebundle(self, subject: Any) -> dict[str, str]: ...

    def for_marimo(self, subject: Any) -> tuple[str, str]: ...


class Drawable:
    __slots__ = ()
    _painter: ClassVar[Callable[[], Painter]]  # `nnkit/__init__.py` sets it

    def _repr_mimebundle_(self, **_: Any) -> Any:
        return Drawable._painter().mimebundle(self)

    def _mime_(self) -> Any:
        return Drawable._painter().for_marimo(self)
