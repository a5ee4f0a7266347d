"""Paths as people type them, and writing a file so that a failure leaves the old one untouched."""

from __future__ import annotations

import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nnkit.errors import FormatError, InputError


def as_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. As in a shell, `~name` stays as it is if there is no such user."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InputError(f"{path!r:.60} is not a path. Give the name of a file.")
    return Path(os.path.expanduser(os.fsdecode(path)))


def real_path(path: Path) -> Path:
    """Where the links lead. Unlike `Path.resolve`, it leaves a loop of links for `open` to report."""
    return Path(os.path.realpath(path))


def as_text(name: str) -> str:
    """A file's name as text that can be stored, even if its bytes are not UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="replace")


@contextmanager
def replacing(path: str | os.PathLike[str], like: Path | None = None) -> Iterator[Path]:
    """A temporary file, whose content `path` gets if the block ends without an error.

    All else is as if `path` had been opened: links are followed, a pipe is written into, a protected file
    is refused, and permissions stay. A file that is new gets those of `like`, if that exists.
    """
    target = as_path(path)
    try:
        old = _status(target)
        if old is None or stat.S_ISREG(old.st_mode):
            writing = _by_renaming(real_path(target), target if old else like)
        else:
            writing = _by_copying(target)
        with writing as temporary:
            yield temporary
    except (OSError, UnicodeEncodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise FormatError(f"Cannot write {str(path)!r}: {cause}. Choose another path.") from error


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


@contextmanager
def _by_renaming(target: Path, model: Path | None) -> Iterator[Path]:
    if old := _status(target):
        if not old.st_mode & 0o222:  # which would not stop root
            raise PermissionError("the file is read-only")
        os.close(os.open(target, os.O_WRONLY))  # a rename asks only the folder for permission
    model = model if model and model.is_file() else None
    temporary = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    temporary.touch(0o600 if model else 0o666, exist_ok=False)
    try:
        yield temporary
        if model:
            _copy_permissions(model, temporary)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """Owner, group, mode and access lists, as far as this user and this file system allow."""
    old = source.stat()
    with suppress(OSError):
        shutil.copystat(source, target)
        os.utime(target)
    if os.name == "posix":
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.chown(target, owner, group)
        if target.stat().st_gid != old.st_gid:  # another group must not gain what that one had
            target.chmod(old.st_mode & (0o707 | (old.st_mode & 0o007) << 3))


@contextmanager
def _by_copying(target: Path) -> Iterator[Path]:
    """For a pipe or a device, in which a writer could not seek."""
    with tempfile.TemporaryDirectory() as folder:
        temporary = Path(folder, f"content{target.suffix}")
        yield temporary
        with temporary.open("rb") as content, target.open("wb") as stream:
            shutil.copyfileobj(content, stream)
