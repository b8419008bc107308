"""One file's rows, a few at a time. No row is dropped, and no text is read as a number or a null."""

import codecs
import csv
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from .examples import Columns
from .tables import read_table

MAX_ROW_CHARACTERS = 1 << 25
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow")

_NEXT_ROW = re.compile(r"[^\s,\[\]]")


def suffix_of(path: Path) -> str:
    """`.csv` for `A.CSV.gz` too."""
    return (Path(path.stem) if path.suffix.lower() == ".gz" else path).suffix.lower()


def read_file(path: Path, encoding: str, columns: Columns) -> Iterator[tuple[str, Any]]:
    """Where each row is, and the row: JSON text that is not parsed yet, a table's cells by name, or a dict."""
    suffix = suffix_of(path)
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    opened: Callable = partial(gzip.open if path.suffix.lower() == ".gz" else open, path, "rt", encoding=encoding)
    lines = partial(_lines, opened, path)
    try:
        if suffix not in SUFFIXES:
            raise ValueError(f"{path}: expected one of {', '.join(SUFFIXES)}; text may be in a .gz")
        if suffix in (".parquet", ".arrow"):
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(_arrow(path, suffix), 1))
        elif suffix in (".csv", ".tsv"):
            csv.field_size_limit(MAX_ROW_CHARACTERS)
            yield from read_table(lines, str(path), columns)
        elif suffix != ".txt" and (opening := _json_opening(opened)):
            yield from _json_values(opened, path, "]" if opening == "[" else "")
        else:
            for number, line in enumerate(lines(), 1):
                if line.strip():
                    yield f"{path}, line {number}", {columns.text: line.rstrip("\n")} if suffix == ".txt" else line
    except UnicodeError:
        with opened(errors="replace") as file:
            number = next((number for number, line in enumerate(file, 1) if "\ufffd" in line), 1)
        name = encoding.removesuffix("-sig")
        raise ValueError(f"{path}, line {number}: this is not {name} text; name its encoding with --encoding") from None
    except (EOFError, OSError, zlib.error, pa.ArrowException) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


def _lines(opened: Callable, path: Path) -> Iterator[str]:
    with opened() as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise ValueError(f"{path}, line {number}: it is longer than {MAX_ROW_CHARACTERS:,} characters")
            yield line


def _json_opening(opened: Callable) -> str | None:
    """The bracket that opens an array or an indented object. JSON Lines has neither."""
    with opened() as file:
        found = re.match(r"\s*(\[|\{(?=\s*\n))", file.read(4096))
    return found[1] if found else None


def _json_values(opened: Callable, path: Path, closing: str) -> Iterator[tuple[str, str]]:
    """The text of each value, with no more than a few of them in memory."""
    text, at, number, decoder = "", 0, 1, json.JSONDecoder()
    with opened() as file:
        while True:
            start = found.start() if (found := _NEXT_ROW.search(text, at)) else len(text)
            try:
                at = decoder.raw_decode(text, start)[1]
            except (ValueError, RecursionError) as error:
                more = file.read(max(1 << 20, len(text) - at))
                if not more and start == len(text) and text.rstrip().endswith(closing):
                    return
                if not more or len(text) - at > MAX_ROW_CHARACTERS:
                    reason = getattr(error, "msg", error)
                    raise ValueError(f"{path}, row {number}: this is too long, or not valid JSON ({reason})") from None
                text, at = text[at:] + more, 0
            else:
                yield f"{path}, row {number}", text[start:at]
                number += 1


def _arrow(path: Path, suffix: str) -> Iterator[dict[str, Any]]:
    with pa.memory_map(str(path)) as file:
        parquet = suffix == ".parquet"
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(256) if parquet else pa.ipc.open_stream(file):
            kind = pa.struct(batch.schema)
            for start in range(0, len(batch), 256):
                yield from (_as_written(row, kind) for row in batch.slice(start, 256).to_pylist())


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives each object the keys of all the others, as nulls, and `datasets` stores uneven ones as JSON text."""
    if isinstance(value, dict):
        return {key: _as_written(item, kind[key].type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return json.loads(value) if isinstance(kind, pa.JsonType) and value else value
