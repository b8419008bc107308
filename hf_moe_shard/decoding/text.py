"""Text from tokens as they come, never with half a character or the start of a stop string."""

from collections.abc import Sequence
from typing import Any

_CONTEXT = 4


class TextStream:
    def __init__(self, tokenizer: Any, prompt: Sequence[int], stop_strings: Sequence[str]) -> None:
        self.tokenizer, self.stop_strings = tokenizer, stop_strings
        # Some tokenizers drop a leading space, so new tokens are decoded behind a few old ones.
        self.tokens, self.held, self.stopped = list(prompt[-_CONTEXT:]), "", False
        self.decoded = len(self.tokens)

    def add(self, token: int) -> str:
        self.tokens.append(token)
        return self._release(final=False)

    def finish(self) -> str:
        return "" if self.stopped else self._release(final=True)

    def _release(self, final: bool) -> str:
        if self.tokenizer is None:
            return ""
        before, now = (self._decode(tokens) for tokens in (self.tokens[: self.decoded], self.tokens))
        fresh = now[len(before.rstrip("\ufffd") if not now.startswith(before) else before) :]
        # The last token may hold whole characters and then part of one.
        text = self.held + (fresh if final else fresh.rstrip("\ufffd"))
        if ends := [text.index(stop) for stop in self.stop_strings if stop in text]:
            self.stopped = True
            return text[: min(ends)]
        if fresh.endswith("\ufffd") and not final:
            return ""
        self.tokens = self.tokens[-_CONTEXT:]
        self.decoded = len(self.tokens)
        starts = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.stop_strings)]
        cut = len(text) if final or not starts else starts[0]
        self.held = text[cut:]
        return text[:cut]

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False)
