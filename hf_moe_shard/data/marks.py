"""Marks around each text of a conversation, which show what a chat template kept and where it put it."""

import re
from typing import Any, NamedTuple

from .messages import Message

_MARK = re.compile(r"Zq9x(\d+)xZ")
"""Letters and digits, which no filter escapes or trims."""
_SWITCHES = re.compile(r"(</?think>|</?tool_response>|/no_?think|/think)")
"""Templates look for these in a turn's text, so they stay outside the marks."""
_THOUGHTS = ("reasoning_content", "thinking", "reasoning")


class Piece(NamedTuple):
    """One text of a turn. Templates leave out an earlier turn's `thought` by design."""

    turn: int
    name: str
    thought: bool


def mark(messages: list[Message]) -> tuple[list[Message], list[Piece]]:
    """Piece `n` is put between the marks `2n` and `2n + 1`."""
    pieces: list[Piece] = []

    def wrap(value: Any, piece: Piece, even_if_empty: bool = False) -> Any:
        if isinstance(value, dict):
            return {key: wrap(item, piece) for key, item in value.items()}
        if isinstance(value, list):
            return [wrap(item, piece) for item in value]
        if not isinstance(value, str) or not ((core := value.strip()) or even_if_empty):
            return value
        pieces.append(piece)
        return value.replace(core, f"Zq9x{2 * len(pieces) - 2}xZ{core}Zq9x{2 * len(pieces) - 1}xZ", 1)

    def wrap_content(text: str, turn: int, message: Message) -> str:
        runs, piece = _SWITCHES.split(text), Piece(turn, f"a `{message['role']}` turn", False)
        if "tool_calls" in message:
            # gpt-oss treats them as reasoning.
            piece = Piece(turn, "the words beside a tool call", True)
        for at in range(0, len(runs), 2):
            thinks = message["role"] == "assistant" and "</think>" in runs[at:]
            runs[at] = wrap(runs[at], Piece(turn, "a reply's reasoning", True) if thinks else piece)
        return "".join(runs)

    marked = []
    for turn, message in enumerate(messages):
        copy, count, content = dict(message), len(pieces), message["content"]
        copy |= {key: wrap(copy[key], Piece(turn, "a reply's reasoning", True)) for key in _THOUGHTS if key in copy}
        if isinstance(content, str):
            copy["content"] = wrap_content(content, turn, message)
        else:
            copy["content"] = [
                p | {"text": wrap_content(p["text"], turn, message)} if "text" in p else p for p in content
            ]
        if calls := message.get("tool_calls"):
            copy["tool_calls"] = [
                c | {"function": wrap(c["function"], Piece(turn, "a tool call", False))} for c in calls
            ]
        if len(pieces) == count and message["role"] == "assistant" and message.get("weight", 1):
            copy["content"] = wrap(content, Piece(turn, "an empty reply", False), even_if_empty=True)
        marked.append(copy)
    return marked, pieces


class Rendering:
    """What a template wrote for marked messages: the `text` without its marks, and the `dropped` pieces."""

    def __init__(self, marked_text: str, pieces: list[Piece]) -> None:
        runs = _MARK.split(marked_text)
        self.text, self.positions, self.turns = "".join(runs[::2]), [0], [-1]
        self._extents: dict[int, tuple[int, int]] = {}
        seen = set()
        for index, (before, number) in enumerate(zip(runs[::2], map(int, runs[1::2]), strict=False), 1):
            self.positions.append(self.positions[-1] + len(before))
            self.turns.append(turn := pieces[number // 2].turn)
            # A function's name comes again with its result.
            if number not in seen:
                self._extents[turn] = self._extents.get(turn, (index, index))[0], index
                seen.add(number)
        self.dropped = [piece for n, piece in enumerate(pieces) if 2 * n not in seen or 2 * n + 1 not in seen]
        self.tail = self.text[self.positions[-1] :]

    def around(self, turn: int) -> tuple[int, int, int, int] | None:
        """The end of the text before a turn's own, their start and end, and the start of the next. None if the
        template left the turn out, or put another inside it."""
        first, last = self._extents.get(turn, (0, 0))
        if not first or set(self.turns[first : last + 1]) != {turn}:
            return None
        following = (self.positions[at] for at in range(last, len(self.turns)) if self.turns[at] != turn)
        return self.positions[first - 1], self.positions[first], self.positions[last], next(following, len(self.text))
