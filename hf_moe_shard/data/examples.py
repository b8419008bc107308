"""One form of example, from rows in TRL's, ShareGPT's, Alpaca's and OpenAI's forms."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .messages import alpaca_turns, are_messages, parse_json, place_images, read_messages, read_settings, read_text

_LAYOUTS = (("messages",), ("prompt", "completion"), ("text",), ("conversations",), ("instruction", "output"))
_MEANINGFUL = {
    *("messages", "conversations", "prompt", "completion", "instruction", "input", "output", "history", "context"),
    *("system", "system_prompt", "response", "chosen", "tools", "functions", "documents", "chat_template_kwargs"),
    *("image", "images", "video", "videos", "audio", "audios"),
}
"""Columns that other trainers put into an example."""


class Row(NamedTuple):
    """A row as `read_file` gives it, and the folder that its image paths start from."""

    where: str
    value: Any
    folder: str = "."


@dataclass
class Example:
    """A prompt and what follows it, both as text or both as messages. Text alone, or a whole chat, has no prompt."""

    prompt: Any
    completion: Any
    settings: dict[str, Any] = field(default_factory=dict)
    """For the chat template: `tools`, and whatever else the row sets."""

    @property
    def is_conversation(self) -> bool:
        return isinstance(self.completion, list)


@dataclass(frozen=True)
class Columns:
    """`text` names the column of plain text. Any other than `text` itself is then the only one that is read."""

    text: str = "text"
    ignored: tuple[str, ...] = ()

    @property
    def wanted(self) -> str:
        layouts = ", ".join(" and ".join(f"`{name}`" for name in layout) for layout in _LAYOUTS)
        return f"one of: {layouts}" if self.text == "text" else f"the column `{self.text}`"

    def name(self, column: str) -> str:
        """What a column is read as; empty if it is not."""
        column = column.strip().lower()
        if self.text != "text":
            return "text" if column == self.text.lower() else ""
        return "" if column in map(str.lower, self.ignored) else column

    def layout(self, columns: Iterable[str]) -> tuple[str, ...]:
        names = set(map(self.name, columns))
        return next((layout for layout in _LAYOUTS if names.issuperset(layout)), ())


def to_example(row: Row, columns: Columns) -> tuple[Example, list[str]]:
    """The example in a row, and the columns that it has no use for. A `ValueError` says what is wrong with the row."""
    value = parse_json(row.value) if isinstance(row.value, str) else row.value
    is_table = isinstance(row.value, list)
    if not (is_table or isinstance(value, dict)):
        raise ValueError(f"expected an object with {columns.wanted}")
    pairs = [(name, cell) for name, cell in (value if is_table else value.items()) if cell is not None]
    names = [columns.name(name) for name, _ in pairs]
    if not (layout := columns.layout(name for name, _ in pairs)):
        raise ValueError(f"expected {columns.wanted}; found {', '.join(name for name, _ in pairs) or 'nothing'}")
    if twice := [name for name in names if names.count(name) > 1 and name in (*_MEANINGFUL, "text")]:
        raise ValueError(f"two columns are named {twice[0]}")
    cells = {name: cell for name, (_, cell) in zip(names, pairs, strict=True) if name}
    if is_table and layout == ("prompt", "completion") and are_messages(cells["prompt"], cells["completion"]):
        cells |= {name: read_messages(cells[name]) for name in layout}
    example = _take_example(cells, layout)
    _check_nothing_is_missed(example, cells)
    return example, sorted(name for name, cell in cells.items() if cell not in ("", []))


def _take_example(cells: dict[str, Any], layout: tuple[str, ...]) -> Example:
    """Removes the cells that it reads."""
    values = [cells.pop(name) for name in layout]
    if layout == ("text",):
        return Example("", read_text(values[0], "text"))
    images = cells.pop("images", None) or cells.pop("image", None)
    prompt: list[dict] = []
    if layout == ("instruction", "output"):
        completion = alpaca_turns(values[0], cells.pop("input", ""), values[1], cells.pop("history", None))
    elif len(layout) == 1:
        completion = read_messages(values[0])
    elif any(isinstance(value, list) for value in values):
        prompt, completion = map(read_messages, values)
    elif images:
        completion = alpaca_turns(values[0], "", values[1], None)
    else:
        return Example(read_text(values[0], "prompt"), read_text(values[1], "completion"))
    if (opening := prompt or completion)[0]["role"] != "system" and str(cells.get("system", "")).strip():
        opening.insert(0, {"role": "system", "content": read_text(cells.pop("system"), "system")})
    place_images(prompt + completion, images)
    tools = cells.pop("tools", None) or cells.pop("functions", None)
    return Example(prompt, completion, read_settings(tools, cells.pop("chat_template_kwargs", None)))


def _check_nothing_is_missed(example: Example, unread: dict[str, Any]) -> None:
    """Many datasets repeat part of an example in another column, and that does no harm."""
    # Preference data marks a reply that is not to be imitated with a false label.
    verdicts = ("label", "kto_tag") if example.prompt or example.is_conversation else ()
    missed = [name for name in verdicts if str(unread.get(name)).lower() == "false"]
    if suspects := sorted(_MEANINGFUL & unread.keys()):
        held = "\n".join(_texts([example.prompt, example.completion, example.settings]))
        missed += [name for name in suspects if any(text.strip() not in held for text in _texts(unread[name]))]
    if missed:
        raise ValueError(
            f"the column `{missed[0]}` would change this example, and this form has no place for it; "
            f"to train without it, pass --ignore_columns {missed[0]}"
        )


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
