"""Training examples from files as people have them. No row is dropped, and no text is read as a number or a null."""

import csv
import json
import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from datasets import load_dataset

from .tables import read_table

MAX_EXAMPLE_CHARACTERS = 1 << 24

_LAYOUTS = (("messages",), ("prompt", "completion"), ("text",))
_WANTED = "the columns `messages`, `prompt` and `completion`, or `text`"
_ROLES = ("system", "developer", "user", "assistant", "tool")

Rows = Iterable[tuple[str, Any]]
"""Each example, after the words that say where it is."""
Examples = dict[str, dict[str, Any]]
"""By those words."""


def read_examples(source: str, split: str = "train", subset: str | None = None, text_field: str = "text") -> Examples:
    path = Path(source)
    readers = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _table, ".tsv": _table}
    suffix = path.suffix.lower()
    if suffix in readers:
        try:
            rows = readers[suffix](path.read_text(encoding="utf-8-sig"), source, text_field)
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise ValueError(f"{source}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    elif suffix == ".parquet":
        import pyarrow.parquet

        rows = _numbered(source, pyarrow.parquet.read_table(path).to_pylist())
    elif path.is_file():
        raise ValueError(f"{source}: expected a .jsonl, .json, .csv, .tsv or .parquet file")
    else:
        rows = _numbered(source, load_dataset(source, subset, split=split))
    examples = dict(_checked(rows, text_field))
    if not examples:
        raise ValueError(f"{source} holds no examples")
    return examples


def _numbered(source: str, rows: Iterable) -> Rows:
    return ((f"{source}, row {number}", row) for number, row in enumerate(rows, 1))


class _Number(str):
    """A JSON number as it was written."""


def _loads(text: str, where: str) -> Any:
    try:
        return json.loads(text, parse_int=_Number, parse_float=_Number)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{where}: this is not valid JSON ({error})") from None


def _json(text: str, source: str, text_field: str) -> Rows:
    if text.lstrip().startswith("["):
        return _numbered(source, _loads(text, source))
    if text.lstrip().partition("\n")[0].strip() == "{":
        return [(source, _loads(text, source))]
    lines = ((f"{source}, line {number}", line) for number, line in enumerate(text.split("\n"), 1))
    return ((where, _loads(line, where)) for where, line in lines if line.strip())


def _table(text: str, source: str, text_field: str) -> Rows:
    def columns_used(names: list[str]) -> int:
        return len(_layout({_column(name, text_field) for name in names}, text_field) or ())

    csv.field_size_limit(MAX_EXAMPLE_CHARACTERS)
    for where, cells in read_table(text, source, columns_used, _wanted(text_field)):
        turns = {name: _turns_in(cell) for name, cell in cells if _column(name, text_field) in _LAYOUTS[1]}
        yield where, [(name, turns.get(name, cell) if all(turns.values()) else cell) for name, cell in cells]


def _turns_in(cell: str) -> list | None:
    """A table holds a list of messages as JSON."""
    with suppress(ValueError):
        turns = _loads(cell, "") if cell.lstrip().startswith("[") else None
        if turns and all(isinstance(turn, dict) and "role" in map(str.lower, turn) for turn in turns):
            return turns
    return None


def _wanted(text_field: str) -> str:
    return _WANTED if text_field == "text" else f"the column `{text_field}`"


def _column(name: str, text_field: str) -> str:
    name = name.strip().lower()
    return "text" if name == text_field.lower() else "" if name == "text" else name


def _layout(columns: Any, text_field: str) -> tuple[str, ...] | None:
    layouts = _LAYOUTS if text_field == "text" else _LAYOUTS[-1:]
    return next((layout for layout in layouts if all(name in columns for name in layout)), None)


def _checked(rows: Rows, text_field: str) -> Iterator[tuple[str, dict[str, Any]]]:
    first, wanted = None, _wanted(text_field)
    unused: set[str] = set()
    for where, row in rows:
        pairs = list(row.items()) if isinstance(row, dict) else row
        if not (isinstance(pairs, list) and all(isinstance(pair, tuple) for pair in pairs)):
            raise ValueError(f"{where}: expected an object with {wanted}")
        names = [_column(name, text_field) for name, _ in pairs]
        row = {name: value for name, (_, value) in zip(names, pairs, strict=True) if value is not None}
        layout = _layout(row, text_field)
        if layout is None:
            raise ValueError(f"{where}: expected {wanted}, and found {', '.join(filter(None, row)) or 'nothing'}")
        if twice := [name for name in layout if names.count(name) > 1]:
            raise ValueError(f"{where}: two columns are named {twice[0]}")
        example = {name: _field(row[name], f"{where}, {name}", name == "messages") for name in layout}
        kinds = {isinstance(value, list) for value in example.values()}
        first = first or (layout, kinds)
        if len(kinds) > 1 or (layout, kinds) != first:
            raise ValueError(f"{where}: plain text, conversations and prompts with completions cannot be mixed")
        if kinds == {True}:
            for name in ("tools", "chat_template_kwargs"):
                value = row.get(name) or None
                example[name] = _plain(_loads(value, f"{where}, {name}") if isinstance(value, str) else value) or None
        try:
            json.dumps(example, ensure_ascii=False).encode()
        except (UnicodeEncodeError, TypeError) as error:
            raise ValueError(f"{where}: this cannot be written as UTF-8 text ({error})") from None
        unused |= row.keys() - example.keys() - {""}
        yield where, example
    if unused:
        logging.getLogger(__name__).warning(f"These columns are not used: {', '.join(sorted(unused))}")


def _field(value: Any, where: str, is_conversation: bool) -> Any:
    if is_conversation and isinstance(value, str):
        value = _loads(value, where)
    if isinstance(value, list) and value:
        return [_message(message, where) for message in value]
    if is_conversation or isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        wanted = "a list of messages" if is_conversation else "text"
        raise ValueError(f"{where}: expected {wanted}, and found {value!r:.60}")
    if len(str(value)) > MAX_EXAMPLE_CHARACTERS:
        raise ValueError(f"{where}: the text is longer than {MAX_EXAMPLE_CHARACTERS:,} characters")
    return str(value)


def _message(message: Any, where: str) -> dict[str, Any]:
    fields = (
        {key.strip().lower(): v for key, v in message.items() if v is not None} if isinstance(message, dict) else {}
    )
    role, content = (
        str(fields.get("role")).strip().lower(),
        fields.get("content", "" if "tool_calls" in fields else None),
    )
    if role not in _ROLES or not isinstance(content, str):
        raise ValueError(f"{where}: a message needs text in `content` and a `role` in {_ROLES}; found {message!r:.80}")
    return _plain(fields) | {"role": role, "content": str(content)}


def _plain(value: Any) -> Any:
    """Outside text fields, numbers are numbers."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return json.loads(value) if isinstance(value, _Number) else value
