"""A folder that appears whole or not at all."""

from __future__ import annotations

import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_CURRENT_FOLDER, _EXCHANGE = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE


@contextmanager
def staged_folder(folder: Path, is_outdated: Callable[[str], bool]) -> Iterator[Path]:
    """An empty folder beside `folder`, which takes its place if the block ends without an error.

    What `folder` held is kept, at any depth, but for paths that were written anew or are outdated.
    What a killed process leaves behind is hidden, and the next one clears it.
    """
    folder = folder.expanduser().resolve()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"The output must be a folder; {folder} is a file.")
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise ValueError(
            f"{folder} cannot be replaced in one step, because it is a mount point or holds the "
            "current folder. Name a new folder inside it."
        )
    work = folder.with_name(f".{folder.name}.fp8kit-partial")
    new, old = work / "new", work / "old"
    work.mkdir(parents=True, exist_ok=True)
    with locked(work, folder):
        try:
            _clear(new, old, folder)
            new.mkdir()
            try:
                yield new
                for path in (*new.rglob("*"), new):
                    sync(path)
            except OSError as error:
                if error.errno and not error.filename:  # "No space left" does not say where
                    error.filename = str(folder)
                raise
            if folder.exists():
                _keep_others(folder, new, is_outdated)
            if not (folder.exists() and _exchange(new, folder)):
                if folder.exists():
                    folder.rename(old)
                new.rename(folder)
            sync(folder.parent)
        finally:
            _clear(new, old, folder)
            work.rmdir()


def _clear(new: Path, old: Path, folder: Path) -> None:
    if old.exists() and not folder.exists():  # it stopped between the two renames
        old.rename(folder)
    for leftover in (new, old):
        if leftover.exists():
            shutil.rmtree(leftover)


def _keep_others(folder: Path, new: Path, is_outdated: Callable[[str], bool]) -> None:
    def is_replaced(path: Path) -> bool:
        name = path.relative_to(folder)
        if path.is_symlink() or not path.is_dir():
            return is_outdated(name.as_posix()) or (new / name).exists()
        inside = list(path.iterdir())
        return (new / name).is_file() or (bool(inside) and all(map(is_replaced, inside)))

    def not_kept(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if is_replaced(Path(parent, name))]

    shutil.copytree(folder, new, True, not_kept, _link_or_copy, dirs_exist_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        shutil.copy2(source, target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, if the system and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    paths = (_CURRENT_FOLDER, bytes(first), _CURRENT_FOLDER, bytes(second))
    return rename is not None and rename(*paths, _EXCHANGE) == 0


@contextmanager
def locked(work: Path, folder: Path) -> Iterator[None]:
    """The system drops the lock when its process dies."""
    if sys.platform == "win32":
        yield
        return
    import fcntl

    with _opened(work) as descriptor:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another process is writing {folder}.") from None
        except OSError:  # some network file systems lock no folders
            pass
        yield


def sync(path: Path) -> None:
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
