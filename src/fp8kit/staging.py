"""A file or folder that appears whole or not at all."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A path for a file or folder, which replaces `target` if the block ends without an error.

    Files written beside that path arrive beside `target` first, and must have names that are free
    there. What a killed process leaves behind is hidden, and the next one clears it.
    """
    work = target.with_name(f".{target.name}.fp8kit-partial")
    draft, old = work / "new" / target.name, work / "old"
    work.mkdir(parents=True, exist_ok=True)
    with _locked(work, target):
        try:
            _clear(old, target)
            draft.parent.mkdir()
            yield draft
            _publish(draft, target, old)
        except OSError as error:
            if error.errno and not error.filename:  # "No space left" does not say where
                error.filename = str(target)
            raise
        finally:
            _clear(old, target)
            work.rmdir()


def _clear(old: Path, target: Path) -> None:
    if old.exists() and not target.exists():  # it stopped between the two renames
        old.rename(target)
    for leftover in old.parent.iterdir():
        shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()


def _publish(draft: Path, target: Path, old: Path) -> None:
    """Moving `draft` is the one step that counts."""
    for path in draft.parent.rglob("*"):
        # Links, of either kind, stand for what the earlier folder held.
        if not path.is_symlink() and (path.is_dir() or path.stat().st_nlink < 2):
            _sync(path)
    companions = {path: target.with_name(path.name) for path in draft.parent.iterdir()}
    del companions[draft]
    try:
        for path, place in companions.items():
            path.replace(place)
            _sync(target.parent)
        if not (draft.is_dir() and target.exists()):
            draft.replace(target)
        elif not _exchange(draft, target):
            target.rename(old)
            draft.rename(target)
    except BaseException:
        for place in companions.values() if draft.exists() else ():
            place.unlink(missing_ok=True)
        raise
    _sync(target.parent)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, if the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = (_CURRENT_FOLDER, bytes(first), _CURRENT_FOLDER, bytes(second))
    return rename is not None and rename(*paths, _EXCHANGE) == 0


@contextmanager
def _locked(work: Path, target: Path) -> Iterator[None]:
    """The system drops the lock when its process dies."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _opened(work) as descriptor:
        with suppress(OSError):  # some network file systems lock no folders
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"Another process is writing {target}.") from None
        yield


def _sync(path: Path) -> None:
    if sys.platform != "win32":  # which opens no folders, and syncs only files open for writing
        with _opened(path) as descriptor:
            os.fsync(descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
