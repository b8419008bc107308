"""A source's tokens: made on all cores, kept on disk, and found there again."""

import hashlib
import json
import os
import zlib
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
import transformers
from filelock import FileLock
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from ..files import staged
from .examples import Columns, Row, to_example
from .images import contents
from .sources import Source
from .tokens import IGNORED, Encoder

CHUNK_BYTES, CHUNK_ROWS = 1 << 20, 500

_IMAGE = pa.struct({"bytes": pa.binary(), "path": pa.string(), "stamp": pa.string()})
_SCHEMA = pa.schema(
    {"input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32()), "image_files": pa.list_(_IMAGE)}
    | {"length": pa.int64(), "learned": pa.int64(), "cut": pa.bool_(), "first": pa.bool_(), "conversation": pa.bool_()}
    | {"example": pa.int64(), "checksum": pa.int64(), "where": pa.string(), "unused": pa.string()}
)
"""A row is a sequence. `example` is a hash of the example that it comes from, and `first` marks that one's first."""


@dataclass
class Prepared:
    """Some of the rows of a file of tokens. Those with nothing left to learn after their cut are among them."""

    table: datasets.Dataset
    rows: np.ndarray

    def __getitem__(self, column: str) -> np.ndarray:
        return self.table.data.column(column).to_numpy()[self.rows]

    @property
    def has_images(self) -> bool:
        return any(len(chunk.flatten()) for chunk in self.table.data.column("image_files").chunks)

    def dataset(self, keep_unlearned: bool = False) -> datasets.Dataset:
        """For a trainer."""
        rows = self.rows if keep_unlearned else self.rows[self["learned"] > 0]
        return self.table.select_columns(["input_ids", "labels", "image_files"][: 2 + self.has_images]).select(rows)

    def hold_out(self, fraction: float, seed: int) -> tuple["Prepared", "Prepared"]:
        """The rest, and that share of the examples. An example's copies stay together."""
        examples = np.random.default_rng(seed).permutation(np.unique(self["example"]))
        held = np.isin(self["example"], examples[: max(1, round(fraction * len(examples)))])
        return Prepared(self.table, self.rows[~held]), Prepared(self.table, self.rows[held])

    def checksum(self) -> str:
        """Of the examples, their tokens and their order."""
        return hashlib.sha256(self["example"].tobytes() + self["checksum"].tobytes()).hexdigest()[:16]


def prepare(source: Source, encoder: Encoder, keep: slice, workers: int | None = None, quiet: bool = False) -> Prepared:
    """Tokenize a source, unless the cache of `datasets` has its tokens. Each sequence is cut to `keep`."""
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    state = [source.fingerprint(), encoder.fingerprint(), keep, code, transformers.__version__]
    key = hashlib.sha256(repr(state).encode()).hexdigest()[:32]
    path = Path(datasets.config.HF_DATASETS_CACHE, "hf_moe_shard", key, "tokens.arrow")
    # One rank on each machine does the work, and the others wait here.
    with FileLock(path.parent.with_suffix(".lock")):
        if not (path.exists() and _images_unchanged(path, encoder)):
            with staged(path.parent) as stage:
                _write(source, _Job(source.columns, encoder, keep), stage / path.name, workers, quiet)
        table = datasets.Dataset.from_file(str(path))
    return Prepared(table, np.arange(len(table)))


def _images_unchanged(path: Path, encoder: Encoder) -> bool:
    with pa.memory_map(str(path)) as file:
        images = (image for batch in pa.ipc.open_stream(file) for image in batch["image_files"].flatten())
        return all(image["stamp"].as_py() == encoder.vision.stamp(image["path"].as_py()) for image in images)


def _write(source: Source, job: "_Job", path: Path, workers: int | None, quiet: bool) -> None:
    if not (count := len(source)):
        raise ValueError(f"{source.name} holds no examples")
    size = max(1, min(CHUNK_ROWS, CHUNK_BYTES * count // sum(file.stat().st_size for file in source.paths)))
    rows = iter(source)
    chunks = iter(lambda: list(islice(rows, size)), [])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = min(workers or cores, count // size)
    # A DataLoader keeps the order and few chunks in flight, and its workers end when this process does.
    batches: Any = DataLoader(
        job,
        batch_size=None,
        sampler=chunks,
        num_workers=workers if workers > 1 else 0,
        worker_init_fn=_one_thread,
        generator=torch.Generator(),
    )
    bar = tqdm(desc="Preparing", total=count, unit=" examples", leave=False, disable=quiet)
    with bar, pa.ipc.new_stream(str(path), _SCHEMA) as writer:
        for batch in batches:
            if isinstance(batch, ValueError):
                raise batch
            writer.write_batch(batch)
            bar.update(batch["first"].true_count)


def _one_thread(worker: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


@dataclass
class _Job(torch.utils.data.Dataset):
    """Gives a chunk of rows' tokens. An error is returned, since the DataLoader would bury it in a traceback."""

    columns: Columns
    encoder: Encoder
    keep: slice

    def __getitem__(self, chunk: list[Row]) -> Any:
        records = []
        for row in chunk:
            try:
                records += self._records(row)
            except RecursionError:
                return ValueError(f"{row.where}: this is nested too deeply")
            except (ValueError, TypeError, LookupError, OSError) as error:
                return ValueError(f"{row.where}: {error}")
        return pa.RecordBatch.from_pylist(records, _SCHEMA)

    def _records(self, row: Row) -> list[dict[str, Any]]:
        example, unused = to_example(row, self.columns)
        written = json.dumps(vars(example), ensure_ascii=False, default=repr).encode()
        shared: dict[str, Any] = {
            "where": row.where,
            "unused": "\n".join(unused),
            "conversation": example.is_conversation,
        }
        shared["example"] = int.from_bytes(hashlib.blake2b(written, digest_size=7).digest())
        records = []
        for number, tokens in enumerate(self.encoder.encode(example, row.folder)):
            ids, labels = tokens.input_ids[self.keep], tokens.labels[self.keep]
            cut = len(ids) < len(tokens.input_ids)
            if cut and tokens.images and (self.keep.start or len(ids) < tokens.images_end):
                raise ValueError(
                    f"its {len(tokens.input_ids):,} tokens would be cut through an image: raise --max_length"
                )
            images = [image | {"stamp": self.encoder.vision.stamp(image.get("path"))} for image in tokens.images]
            checksum = zlib.crc32(b"".join([ids.tobytes(), labels.tobytes(), *map(contents, images)]))
            record = {"input_ids": ids, "labels": labels, "image_files": images, "checksum": checksum, "cut": cut}
            record |= {"length": len(ids), "learned": np.count_nonzero(labels[1:] != IGNORED), "first": not number}
            records.append(shared | record)
        return records
