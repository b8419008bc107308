"""Writing an output so that, whenever the process dies, it is the old one or the new one, whole."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

_PARTIAL, _LOCK, _OLD, _CURRENT = ".partial-", ".hf-moe-shard.lock", ".old", ".current"
# safetensors, tokenizers and torch.save do not raise OSError, and the last gives no cause.
_NO_ROOM = re.compile(r"No space left|File too large|quota exceeded|PytorchStreamWriter|unexpected pos|iostream error")
_open_stage: ContextVar[tuple[Path, Path, list[str]] | None] = ContextVar("open_stage", default=None)


def owning(folder: str | os.PathLike) -> AbstractContextManager:
    """Lock a run's output folder until the block or the process ends. The thread that holds the lock may ask again."""
    try:
        return FileLock(Path(folder, _LOCK).resolve(), is_singleton=True).acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"Another run is writing to {folder}: choose another output folder") from None


@contextmanager
def naming_full_disk(destination: str | os.PathLike) -> Iterator[None]:
    """Turn any library's report of a full disk into one `OSError`."""
    try:
        yield
    except Exception as error:
        if not _NO_ROOM.search(str(error)):
            raise
        raise OSError(f"No space left to write {destination}. What was saved before is unchanged.") from error


@contextmanager
def staged(destination: str | os.PathLike, replaces: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty folder. Once the block succeeds and its files are on the disk, they all appear in `destination`.

    At that moment the files that match a `replaces` pattern disappear. Other files stay. A nested call for the same
    destination adds to the outer one's output.
    """
    destination = Path(destination).resolve()
    if (outer := _open_stage.get()) and outer[0] == destination:
        outer[2].extend(replaces)
        yield outer[1]
        return
    if destination.exists() and not destination.is_dir():
        raise NotADirectoryError(f"{destination} is a file, and a folder is needed")
    # Inside the destination if it exists: it may be a mount point, or its parent may be read-only.
    parent = destination if destination.exists() else destination.parent
    with naming_full_disk(destination), ExitStack() as cleanup:
        parent.mkdir(parents=True, exist_ok=True)
        work = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=parent))
        cleanup.callback(lambda: _remove_if_empty(work))
        cleanup.enter_context(FileLock(work / _LOCK))
        cleanup.callback(lambda: _finish(work))
        for other in {*destination.glob(f"{_PARTIAL}*/"), *destination.parent.glob(f"{_PARTIAL}*/")} - {work}:
            # A free lock means that its writer is dead. Another user's folder is not to be trusted.
            with suppress(OSError):
                if other.lstat().st_uid == work.stat().st_uid:
                    with FileLock(other / _LOCK, timeout=0):
                        _finish(other)
                    _remove_if_empty(other)
        stage, patterns = work / destination.name, list(replaces)
        stage.mkdir()
        cleanup.callback(_open_stage.reset, _open_stage.set((destination, stage, patterns)))
        yield stage
        for name in _files_in(stage):
            with (stage / name).open("rb+") as file:
                os.fsync(file.fileno())
        # Another rank may be saving the same files at this moment, so let the rename find out.
        with suppress(OSError):
            if not destination.exists():
                stage.rename(destination)
                return
        work = work if parent == destination else work.rename(destination / work.name)
        with FileLock(turn := destination / f"{_PARTIAL}commit"):
            _commit(work, work / stage.name, patterns)
            _finish(work)
            with suppress(OSError):
                turn.unlink()


def _commit(work: Path, stage: Path, replaces: list[str]) -> None:
    """No system call replaces several files. So make each a link through `_CURRENT`, and then turn that one link."""
    destination, current = work.parent, work / _CURRENT
    matches = (path for pattern in replaces for path in destination.glob(pattern))
    stale = (path.relative_to(destination) for path in matches if path.is_file() and not path.match(f"{_PARTIAL}*"))
    names = sorted({*_files_in(stage), *stale}, reverse=True)
    (work / _OLD).mkdir()
    try:
        current.symlink_to(_OLD)
    except OSError:
        # This file system has no links. The old files go first, so that they are never mixed with the new.
        stage.rename(current)
        for name in names:
            (destination / name).unlink(missing_ok=True)
        return
    for name in names:
        for folder in (destination, current):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (path := destination / name).exists():
            link_or_copy(path, current / name)
        _point(path, os.path.relpath(current / name, path.parent), work)
    _point(current, stage.name, work)


def _point(link: Path, target: str, work: Path) -> None:
    (work / ".link").symlink_to(target)
    (work / ".link").replace(link)


def _finish(work: Path) -> None:
    """Put the files that `_CURRENT` shows in their links' places, and remove a writer's folder."""
    current = work / _CURRENT
    for name in sorted({name for folder in work.glob("*/") for name in _files_in(folder)} if current.exists() else ()):
        path = work.parent / name
        if not current.is_symlink() or (path.is_symlink() and work.name in os.readlink(path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            (current / name).replace(path) if (current / name).exists() else path.unlink()
    shutil.rmtree(work, ignore_errors=True)


def _remove_if_empty(work: Path) -> None:
    """NFS keeps a file that is open, so there a writer's folder can go only after its lock is released."""
    with suppress(OSError):
        work.rmdir()


def _files_in(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copy(source, target)


def check_new(destination: str | os.PathLike, overwrite: bool) -> None:
    path = Path(destination)
    found = [own for own in path.iterdir() if not own.name.startswith((_PARTIAL, _LOCK))] if path.is_dir() else [path]
    if not overwrite and any(own.exists() for own in found):
        raise FileExistsError(f"{path} exists: choose another output, or pass --overwrite")
