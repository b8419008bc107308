"""Which files a name stands for, and which of their rows a split takes."""

import glob
import hashlib
import logging
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from .examples import Columns, Row
from .readers import SUFFIXES, read_file, suffix_of

_HELD_OUT = {"test": {"test", "testing", "eval", "evaluation"}, "validation": {"validation", "valid", "val", "dev"}}
_NOT_DATA = re.compile(r"(^|/)(\.|(readme|license)\b)")

logger = logging.getLogger(__name__)


class Source:
    """The rows of files, folders, globs or Hub datasets, one after another.

    Args:
        names: The paths, patterns and Hub ids.
        split: A split in the syntax of `datasets`, such as `train[:90%]`. A slice is of all the rows together.
        role: The default split. A file that is named outright is this split, and `train` too.
        subset: A Hub dataset's configuration.
        encoding: That of the text files.
        columns: How the rows' columns are to be read.
    """

    def __init__(
        self,
        names: Sequence[str],
        split: str | None = None,
        role: str = "train",
        subset: str | None = None,
        encoding: str = "utf-8",
        columns: Columns | None = None,
    ) -> None:
        self.name, self.encoding, self.columns = " ".join(names), encoding, columns or Columns()
        self.split = datasets.ReadInstruction.from_spec(split or role)
        self.files = {
            part: [path for name in names for path in _files(name, part, role, subset)]
            for part in re.findall(r"(?:^|\+)([^\[+]+)", str(self.split))
        }

    def __len__(self) -> int:
        return sum(len(numbers) for _, numbers in self._slices)

    def __iter__(self) -> Iterator[Row]:
        return (row for part, numbers in self._slices for row in islice(self._rows(part), numbers.start, numbers.stop))

    @property
    def paths(self) -> list[Path]:
        return [path for paths in self.files.values() for path in paths]

    def fingerprint(self) -> list[Any]:
        """What changes whenever the rows may have."""
        digests = []
        for path in self.paths:
            with path.open("rb") as file:
                digests.append((path.absolute(), hashlib.file_digest(file, "sha256").hexdigest()))
        return [digests, str(self.split), self.encoding, self.columns]

    @cached_property
    def _slices(self) -> list[tuple[str, range]]:
        counts = {part: sum(1 for _ in self._rows(part)) for part in self.files}
        return [(s.splitname, range(counts[s.splitname])[s.from_ : s.to]) for s in self.split.to_absolute(counts)]

    def _rows(self, part: str) -> Iterator[Row]:
        for path in self.files[part]:
            folder = str(path.absolute().parent)
            yield from (Row(where, value, folder) for where, value in read_file(path, self.encoding, self.columns))


def _files(name: str, split: str, role: str, subset: str | None) -> list[Path]:
    path, card = Path(name), Path(name, "README.md")
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        saved = datasets.load_from_disk(name, keep_in_memory=False)
        splits = saved if isinstance(saved, dict) else {"train": saved, role: saved}
        return [Path(file["filename"]) for file in _pick(splits, split, name).cache_files]
    if path.is_dir() and not (subset or (card.is_file() and b"\nconfigs:" in card.read_bytes())):
        return _split_of_folder(path, split)
    matches = [path] if path.exists() else sorted(map(Path, glob.glob(name, recursive=True)))
    if files := [match for match in matches if match.is_file() or not match.exists()]:
        return _pick({"train": files, role: files}, split, name)
    if not path.is_dir() and (_holds_data(path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)):
        raise FileNotFoundError(f"No such file or folder: {name}")
    builder = datasets.load_dataset_builder(name, subset)
    # This is also what lets `datasets` find it again offline.
    builder.download_and_prepare()
    if builder.name in ("json", "csv", "parquet") and not getattr(builder.config, "field", None):
        # Its own readers take 007 for a number, and its cache takes two folders of one name for the same.
        remote = list(_pick(builder.config.data_files, split, name))
        files = list(map(Path, datasets.DownloadManager().download(remote)))
        if all(suffix_of(file) in SUFFIXES for file in files):
            return files
    return [Path(file["filename"]) for file in _pick(builder.as_dataset(), split, name).cache_files]


def _pick(splits: Any, split: str, name: str) -> Any:
    if split not in splits:
        raise ValueError(f"{name} has no split named {split}; it has {', '.join(map(str, splits)) or 'no data files'}")
    return splits[split]


def _holds_data(path: Path) -> bool:
    return any(suffix.lower() in SUFFIXES for suffix in path.suffixes)


def _below(folder: Path, covered: list[Path]) -> Iterator[Path]:
    """Every file, also through links that lead away from the `covered` folders. A broken link fails when it is read."""
    for path in sorted(folder.rglob("*")):
        if not path.is_dir():
            yield path
        elif not any(path.resolve().is_relative_to(root) or root.is_relative_to(path.resolve()) for root in covered):
            covered.append(path.resolve())
            yield from _below(path, covered)


def _split_of_folder(folder: Path, wanted: str) -> list[Path]:
    """Every data file is for training, unless a word in its path holds it out."""
    splits: dict[str, list[Path]] = {}
    names = {path: path.relative_to(folder).as_posix().lower() for path in _below(folder, [folder.resolve()])}
    words = {path: set(re.findall("[a-z]+", name)) for path, name in names.items() if not _NOT_DATA.search(name)}
    for path in filter(_holds_data, words):
        split = next((split for split, marks in _HELD_OUT.items() if marks & words[path]), "train")
        splits.setdefault(split, []).append(path)
    unnamed = [path for path in splits.get("train", ()) if not words[path] & {"train", "training"}]
    if unnamed and (held := splits.get("test") or splits.get("validation")):
        raise ValueError(f"{held[0]} looks held out, but {unnamed[0]} names no split: give the files or a glob instead")
    if len(files := _pick(splits, wanted, str(folder))) < len(words):
        logger.info(f"The {wanted} split of {folder} is {len(files):,} of its {len(words):,} files")
    return files
