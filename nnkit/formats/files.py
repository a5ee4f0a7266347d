"""Writing a file so that a failure leaves the old one untouched."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnkit.errors import FormatError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A temporary path beside `path`, which takes its place if the block ends without an error."""
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield temporary
        os.replace(temporary, target)
    except OSError as error:
        raise FormatError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another path.") from error
    finally:
        if temporary.exists():
            temporary.unlink()
