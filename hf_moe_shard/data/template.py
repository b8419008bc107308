"""Which text is the assistant's, and which token ends it, under any chat template.

Nothing here knows a model. A reply starts where the template's generation prompt ends. Short made-up conversations
show how the template ends one, and in what form it takes content and tool calls.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any, NamedTuple

from .marks import Rendering, mark
from .messages import Message

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_QUESTION, _REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
_FUNCTION = {"type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"id": "call00001", **_FUNCTION}]}
_RESULT = {"role": "tool", "content": "R", "name": "f", "tool_call_id": "call00001"}


class Span(NamedTuple):
    """`text[start:end]` is learned, except that at `stop_at` the model learns to write the token `stop`."""

    start: int
    end: int
    stop_at: int
    stop: str


class _Ending(NamedTuple):
    stop: str
    in_history: str
    """What stands in the stop token's place once the conversation goes on."""
    space: str


def shared_start(one: Any, other: Any) -> Any:
    """Of two texts, or two lists of tokens."""
    return os.path.commonprefix([one, other])  # noqa: RUF071


class ChatTemplate:
    """A tokenizer's template. With `day`, that is the date which it writes."""

    def __init__(self, tokenizer: Any, day: date | None = None) -> None:
        self.tokenizer, self.day = tokenizer, day
        self._added = [
            token for token in {*tokenizer.get_added_vocab(), *tokenizer.all_special_tokens} if token.strip()
        ]
        self._openings: dict[tuple[str, ...], int | None] = {}
        self._wants_parts = self._wants_json_text = self._shows_tools = False
        # Some templates take content only as parts, or arguments only as JSON text. Each is kept only if it helps.
        if not self._keeps(_REPLY):
            self._wants_parts = True
            self._wants_parts = self._keeps(_REPLY)
        if not self._keeps(_CALL):
            self._wants_json_text = True
            self._wants_json_text = self._keeps(_CALL)
        self._endings = {False: self._ending(_REPLY, _QUESTION), True: self._ending(_CALL, _RESULT)}

    @property
    def stop_token_ids(self) -> list[int]:
        """The tokens that end a reply and a tool call."""
        return self.tokenizer.convert_tokens_to_ids([ending.stop for ending in self._endings.values() if ending])

    def source(self, tools: Any = None) -> str:
        source = self.tokenizer.get_chat_template(tools=tools)
        if (day := self.day) and "strftime_now" in source:
            return _TODAY.sub(lambda call: json.dumps(day.strftime(call[2])), source)
        return source

    def apply(self, messages: list[Message], **settings: Any) -> Any:
        """`apply_chat_template`, by default to text."""
        options = {"chat_template": self.source(settings.get("tools")), "tokenize": False} | settings
        try:
            return self.tokenizer.apply_chat_template([self._as_wanted(message) for message in messages], **options)
        except Exception as error:
            raise ValueError(f"the chat template refuses this conversation ({error})") from None

    def render(self, messages: list[Message], settings: dict[str, Any]) -> Rendering:
        """The template's own text, checked to hold the whole conversation but for earlier turns' reasoning."""
        text, rendering = self.apply(messages, **settings), self._marked(messages, **settings)
        lost = [piece.name for piece in rendering.dropped if not piece.thought or piece.turn == len(messages) - 1]
        if settings.get("tools") and not self._shows_tools:
            self._shows_tools = text != self.apply(messages, **settings | {"tools": None})
            lost += [] if self._shows_tools else ["the `tools`"]
        if lost:
            raise ValueError(f"the chat template leaves out {lost[0]}; pass one that keeps it as --chat_template_path")
        if rendering.text != text:
            raise ValueError("the chat template rewrites this conversation's text, so its turns cannot be told apart")
        return rendering

    def replies(
        self, messages: list[Message], turns: list[int], settings: dict
    ) -> Iterator[tuple[int, str, list[Span]]]:
        """Texts in which each of these turns is learned once, each with the number of messages that it holds.

        Usually that is one text. A turn whose reasoning the template drops from the history ends a text of its own.
        """
        while turns:
            rendering = self.render(shown := messages[: turns[-1] + 1], settings)
            partial = {piece.turn for piece in rendering.dropped}
            spans = {turn: turn not in partial and self._span(rendering, shown, turn, settings) for turn in turns}
            if not (last := spans[turns[-1]]):
                raise ValueError("the reply cannot be located in the chat template's text: pass --template_marks")
            text = rendering.text + (last.stop if last.stop_at == len(rendering.text) else "")
            yield len(shown), text, [span for span in spans.values() if span]
            turns = [turn for turn in turns if not spans[turn]]

    def reasoning_marks(self) -> tuple[str | None, list[str]]:
        """What a model writes before its reasoning, and what before its answer: for Qwen3, `<think>` and `</think>`.

        The first is empty if the prompt opens the reasoning, and None if the template has no place for any.
        """
        with suppress(ValueError):
            prompt = self._marked([_QUESTION], add_generation_prompt=True).tail
            thinking = self._marked([_QUESTION, _REPLY | {"reasoning_content": "T"}])
            if not thinking.dropped:
                direct, at = self._marked([_QUESTION, _REPLY]), thinking.positions
                before, bare = thinking.text[at[-5] : at[-4]], direct.text[direct.positions[-3] : direct.positions[-2]]
                answers = thinking.text[at[-3] : at[-2]], bare.removeprefix(prompt) if bare.startswith(prompt) else ""
                # A prompt that goes further has closed the reasoning already.
                if before.startswith(prompt):
                    return before.removeprefix(prompt).strip(), [mark.strip() for mark in answers if mark.strip()]
        return None, []

    def _as_wanted(self, message: Message) -> Message:
        if isinstance(content := message["content"], list):
            message = message | {"content": [part if "text" in part else {"type": "image"} for part in content]}
        elif self._wants_parts:
            message = message | {"content": [{"type": "text", "text": content}]}
        if self._wants_json_text and "tool_calls" in message:
            calls = [
                (call, json.dumps(call["function"]["arguments"], ensure_ascii=False)) for call in message["tool_calls"]
            ]
            message = message | {"tool_calls": [c | {"function": c["function"] | {"arguments": a}} for c, a in calls]}
        return message

    def _marked(self, messages: list[Message], **settings: Any) -> Rendering:
        marked, pieces = mark(messages)
        return Rendering(self.apply(marked, **settings), pieces)

    def _keeps(self, reply: Message) -> bool:
        with suppress(ValueError):
            return not self._marked([_QUESTION, reply]).dropped
        return False

    def _ending(self, reply: Message, following: Message) -> _Ending | None:
        if not self._keeps(reply):
            return None
        alone = followed = self._marked([_QUESTION, reply]).tail
        with suppress(ValueError):
            if found := (rendering := self._marked([_QUESTION, reply, following])).around(1):
                followed = rendering.text[found[2] : found[3]]
        present = sorted((token for token in self._added if token in alone + followed), key=len, reverse=True)
        token, eos = "|".join(map(re.escape, present)) or "(?!)", self.tokenizer.eos_token
        prompt = self._marked([_QUESTION], add_generation_prompt=True).tail
        if alone.endswith(prompt) and (closed := re.match(rf"\s*(?:{token})\s*", prompt)):
            # Some templates always ask for another reply.
            alone = alone.removesuffix(prompt) + closed[0]
        closing = re.search(rf"(?:(?:{token})\s*)+$", alone)
        if closing and (reply is _REPLY or self._marked([_QUESTION, _REPLY]).tail.strip()):
            tokens = re.findall(token, closing[0])
            body, stop, rest = alone.rpartition(eos if eos in tokens else tokens[-1])
            there = re.match(token, followed[len(body) :])
            return _Ending(stop, there[0] if there else stop, rest.removesuffix(rest.lstrip()))
        # The template ends no turn. GLM's models write the next role's token; with none, the tokenizer's has to do.
        rest = followed.removeprefix(shared_start(alone, followed))
        if there := re.match(token, rest.lstrip()):
            return _Ending(there[0], there[0], "")
        return _Ending(eos, rest or eos, "") if eos else None

    def _span(self, rendering: Rendering, messages: list[Message], turn: int, settings: dict) -> Span | None:
        text, found, ending = rendering.text, rendering.around(turn), self._endings["tool_calls" in messages[turn]]
        if not (found and ending):
            return None
        before, first, last, after = found
        key = text[before:first], messages[turn - 1]["role"], str(settings | {"tools": "tools" in settings})
        if turn and key not in self._openings:
            self._openings[key] = self._opening(messages[:turn], key[0], settings)
        if (opening := self._openings[key] if turn else first - before) is None:
            return None
        if (at := text.find(ending.stop + ending.space, last, after)) >= 0:
            return Span(before + opening, at + len(ending.stop + ending.space), at, ending.stop)
        if (at := len(text) if turn == len(messages) - 1 else text.find(ending.in_history, last, after)) >= 0:
            return Span(before + opening, at, at, ending.stop)
        return None

    def _opening(self, history: list[Message], between: str, settings: dict) -> int | None:
        """How much of the text between the history and a reply is prompt. It must close a user's turn."""
        closed, prompt = (self._marked(history, add_generation_prompt=asks, **settings).tail for asks in (False, True))
        shared = shared_start(prompt, between)
        closes = history[-1]["role"] != "user" or shared.startswith(shared_start(closed.rstrip(), prompt))
        return len(shared) if closes else None
