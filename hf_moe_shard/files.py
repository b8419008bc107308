"""Writing folders so that a crash or a full disk never leaves half a file under its real name."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def staged(destination: str | os.PathLike, replaces: Sequence[str] = ()) -> Iterator[Path]:
    """Yield an empty folder; once the block succeeds, move what it holds into `destination`.

    A new folder appears whole. In an existing one each file is replaced whole, files that match a `replaces` pattern
    and were not written again are removed, and other files stay.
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
        written = sync(stage)
        # Another rank may be saving the same files at this moment, so let the rename find out.
        with suppress(OSError):
            if not destination.exists():
                stage.rename(destination)
                return
        destination.mkdir(exist_ok=True)
        stale = {path for pattern in replaces for path in destination.glob(pattern)}
        for path in written:
            target = destination / path.relative_to(stage)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)
            stale.discard(target)
        for path in stale:
            path.unlink()


def sync(folder: Path) -> list[Path]:
    """Force a folder's files to disk, and list them."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        with path.open("rb+") as file:
            os.fsync(file.fileno())
    return files


def check_new(destination: str | os.PathLike, overwrite: bool) -> None:
    path = Path(destination)
    if not overwrite and path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(f"{path} exists: choose another output, or pass --overwrite")
