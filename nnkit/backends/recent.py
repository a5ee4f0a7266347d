"""A bounded cache."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the items that were used last. Threads may share it; two that miss at once both make the item.

    Unlike `functools.lru_cache` it holds no function, so its owner is freed without the collector.
    """

    __slots__ = ("_items", "_most")

    def __init__(self, most: int) -> None:
        self._most = most
        self._items: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable) -> T | None:
        try:
            self._items.move_to_end(key)
            return self._items[key]
        except KeyError:
            return None

    def put(self, key: Hashable, item: T) -> T:
        self._items[key] = item
        if len(self._items) > self._most:
            with suppress(KeyError):
                self._items.popitem(last=False)
        return item

    def fetch(self, key: Hashable, make: Callable[[], T]) -> T:
        item = self.get(key)
        return self.put(key, make()) if item is None else item

    def __len__(self) -> int:
        return len(self._items)
