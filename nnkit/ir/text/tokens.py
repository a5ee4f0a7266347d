"""The words of the text form, with the line that each came from."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeVar

from nnkit.errors import FormatError

T = TypeVar("T")

_TOKEN = re.compile(
    r"""(?P<skip>[^\S\n]+|\#[^\n]*|\ufeff)
      | (?P<newline>\n)
      | (?P<string>"(?:[^"\\\n]|\\.)*")
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<word>[^\s\x00-\x40\[-^`{-\x7f][^\s\x00-\x2d/:-@\[-^`{-\x7f]*)
      | (?P<sign>\.\.\.|//|[<>=]=|.)""",
    re.VERBOSE,
)


class Token(NamedTuple):
    kind: str
    text: str
    line: int


class Tokens:
    def __init__(self, source: str) -> None:
        self._tokens, self._at, line = [], 0, 1
        for match in _TOKEN.finditer(source):
            line += match.lastgroup == "newline"
            if match.lastgroup not in ("skip", "newline"):
                self._tokens.append(Token(match.lastgroup or "", match.group(), line))
        self._end = Token("end", "", line)

    def peek(self, ahead: int = 0) -> Token:
        return self._tokens[self._at + ahead] if self._at + ahead < len(self._tokens) else self._end

    def take(self) -> Token:
        token = self.peek()
        if token is self._end:
            self.fail("more text")
        self._at += 1
        return token

    def accept(self, text: str) -> bool:
        found = self.peek().text == text
        self._at += found
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            self.fail(repr(text))

    def name(self) -> str:
        """A word, or any text in double quotes."""
        if self.peek().kind not in ("word", "string"):
            self.fail("a name")
        if self.peek().kind == "word":
            return self.take().text
        try:
            return str(json.loads(self.take().text))
        except ValueError:
            self._at -= 1
            self.fail("a string with valid escapes")

    def listed(self, item: Callable[[], T], closing: str) -> list[T]:
        """Items between commas, up to and with the closing bracket."""
        items = []
        while not self.accept(closing):
            items.append(item())
            if self.peek().text != closing and not self.accept(","):
                self.fail(f"',' or {closing!r}")
        return items

    def formula(self) -> str:
        """The text up to the next comma or closing bracket outside brackets, or to the end of the line."""
        words, depth, line = [], 0, self.peek().line
        while self.peek() is not self._end:
            token = self.peek()
            if not depth and (token.text in (",", ")", "]", "}", "@") or token.line != line):
                break
            depth += (token.text == "(") - (token.text == ")")
            words.append(self.take().text)
        if not words:
            self.fail("a number or a formula")
        return " ".join(words)

    def fail(self, wanted: str) -> NoReturn:
        token = self.peek()
        found = repr(token.text[:40]) if token.text else "the end of the text"
        raise FormatError(f"expected {wanted}, but found {found}.")
