"""Writing folders so that a crash or a full disk never leaves half a file under its real name."""

import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def staged(destination: str | os.PathLike, replaces: Sequence[str] = (), wait_for_disk: bool = True) -> Iterator[Path]:
    """Yield an empty folder; once the block succeeds, move what it holds into `destination`.

    A new folder appears whole. In an existing one each file is replaced whole, files that match a `replaces` pattern
    and were not written again are removed, and other files stay.

    Nothing is replaced before its successor is on the disk. Without `wait_for_disk`, files that replace nothing are
    forced there by a thread, which the process waits for when it exits.
    """
    destination = Path(destination).resolve()
    if destination.exists() and not destination.is_dir():
        raise NotADirectoryError(f"{destination} is a file, and a folder is needed")
    # Inside the destination if it exists: it may be a mount point, or its parent may be read-only.
    parent = destination if destination.exists() else destination.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as holder:
        stage = Path(holder, destination.name)
        stage.mkdir()
        yield stage
        written = {path: destination / path.relative_to(stage) for path in _files_in(stage)}
        stale = {path for pattern in replaces for path in destination.glob(pattern)}
        waits = wait_for_disk or stale or any(target.exists() for target in written.values())
        if waits:
            sync(stage)
        _move(stage, destination, written)
        for path in stale - set(written.values()):
            path.unlink()
    if not waits:
        threading.Thread(target=_force, args=[written.values()], daemon=False).start()


def _move(stage: Path, destination: Path, targets: dict[Path, Path]) -> None:
    # Another rank may be saving the same files at this moment, so let the rename find out.
    with suppress(OSError):
        if not destination.exists():
            stage.rename(destination)
            return
    destination.mkdir(exist_ok=True)
    for path, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)


def sync(folder: Path) -> None:
    """Force a folder's files to disk."""
    _force(_files_in(folder))


def _files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _force(files: Iterable[Path]) -> None:
    for path in files:
        # Its owner may have moved or removed it since.
        with suppress(FileNotFoundError), path.open("rb+") as file:
            os.fsync(file.fileno())


def check_new(destination: str | os.PathLike, overwrite: bool) -> None:
    path = Path(destination)
    if not overwrite and path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(f"{path} exists: choose another output, or pass --overwrite")
