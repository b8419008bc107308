"""Training examples from files as people have them. No row is dropped, and no text is read as a number or a null."""

import csv
import io
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from datasets import Dataset, load_dataset

MAX_EXAMPLE_CHARACTERS = 1 << 24
MAX_TITLE_ROWS = 20

_LAYOUTS = (("messages",), ("prompt", "completion"), ("text",))
_ROLES = ("system", "developer", "user", "assistant", "tool")

Rows = Iterable[tuple[str, Any]]
"""Each example, after the words that say where it is."""


def read_examples(source: str, split: str = "train", subset: str | None = None, text_field: str = "text") -> Dataset:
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
    examples = list(_checked(rows, text_field))
    if not examples:
        raise ValueError(f"{source} holds no examples")
    return Dataset.from_list(examples, on_mixed_types="use_json")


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
    lines = ((f"{source}, line {number}", line) for number, line in enumerate(text.split("\n"), 1))
    return ((where, _loads(line, where)) for where, line in lines if line.strip())


def _table(text: str, source: str, text_field: str) -> Rows:
    csv.field_size_limit(MAX_EXAMPLE_CHARACTERS)
    lines, start, delimiter = _find_header(text, source, text_field)
    reader = csv.reader(
        lines[start:], delimiter=delimiter, strict=True, skipinitialspace=lines[start].count(f"{delimiter} ") > 0
    )
    header, ended = next(reader), 1
    try:
        for cells in reader:
            where, ended = f"{source}, line {start + ended + 1}", reader.line_num
            if any(cell.strip() for cell in cells[len(header) :]) or any(
                c.strip() for c, h in zip(cells, header, strict=False) if not h.strip() and header.index(h)
            ):
                raise ValueError(
                    f"{where}: there are more cells than the header has; quote text that holds {delimiter!r}"
                )
            if any(cell.strip() for cell in cells) and cells != header:
                yield where, [*zip(header, cells, strict=False)]
    except csv.Error as error:
        raise ValueError(f"{source}, line {start + ended + 1}: {error}") from None


def _find_header(text: str, source: str, text_field: str) -> tuple[list[str], int, str]:
    """The first line that names the columns, and the separator with which it does."""
    lines = io.StringIO(text).readlines()
    for number, line in enumerate(lines[:MAX_TITLE_ROWS]):
        # With one column there is no separator, and none of these may split its text.
        for delimiter in "\x1f,;\t|":
            if _layout({_column(cell.strip().strip('"'), text_field) for cell in line.split(delimiter)}):
                return lines, number, delimiter
    raise ValueError(f"{source}: none of the first {MAX_TITLE_ROWS} lines is a header with {_WANTED}")


_WANTED = "the columns `messages`, `prompt` and `completion`, or `text`"


def _column(name: str, text_field: str) -> str:
    name = name.strip().lower()
    return "text" if name == text_field.lower() else "" if name == "text" else name


def _layout(columns: Any) -> tuple[str, ...] | None:
    return next((layout for layout in _LAYOUTS if all(name in columns for name in layout)), None)


def _checked(rows: Rows, text_field: str) -> Iterator[dict[str, Any]]:
    first = None
    unused: set[str] = set()
    for where, row in rows:
        pairs = list(row.items()) if isinstance(row, dict) else row
        if not (isinstance(pairs, list) and all(isinstance(pair, tuple) for pair in pairs)):
            raise ValueError(f"{where}: expected an object with {_WANTED}")
        names = [_column(name, text_field) for name, _ in pairs]
        row = {name: value for name, (_, value) in zip(names, pairs, strict=True) if value is not None}
        layout = _layout(row)
        if layout is None:
            raise ValueError(f"{where}: expected {_WANTED}, and found {', '.join(filter(None, row)) or 'nothing'}")
        if twice := [name for name in layout if names.count(name) > 1]:
            raise ValueError(f"{where}: two columns are named {twice[0]}")
        example = {name: _field(row[name], f"{where}, {name}", name == "messages") for name in layout}
        kinds = {isinstance(value, list) for value in example.values()}
        first = first or (layout, kinds)
        if len(kinds) > 1 or (layout, kinds) != first:
            raise ValueError(f"{where}: plain text, conversations and prompts with completions cannot be mixed")
        if kinds == {True}:
            tools, settings = _plain(row.get("tools")), row.get("chat_template_kwargs") or {}
            example["tools"] = tools and (tools if isinstance(tools, str) else json.dumps(tools))
            example["chat_template_kwargs"] = _plain(_loads(settings, where) if isinstance(settings, str) else settings)
        unused |= row.keys() - example.keys() - {""}
        yield example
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
