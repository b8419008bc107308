"""Text from tokens as they come, never with half a character or the start of a stop string."""

from collections.abc import Sequence
from typing import Any


class TextStream:
    def __init__(self, tokenizer: Any, stop_strings: Sequence[str]) -> None:
        self.tokenizer, self.stop_strings = tokenizer, stop_strings
        # Some tokenizers drop a text's leading space, so new tokens are decoded behind a letter.
        self.lead = [] if tokenizer is None else tokenizer.encode("a", add_special_tokens=False)
        self.pending: list[int] = []
        self.unsent, self.stopped = "", False

    def add(self, token: int) -> str:
        if self.tokenizer is None:
            return ""
        self.pending.append(token)
        # Not tokenizers' DecodeStream, which raises when a stray byte spoils the byte-fallback character before it.
        fresh = self._rest()
        return self._release(fresh, final=False) if fresh and not fresh.endswith("\ufffd") else ""

    def finish(self) -> str:
        return "" if self.stopped else self._release(self._rest() if self.pending else "", final=True)

    def _rest(self) -> str:
        """The pending tokens' text, even if it ends in half a character."""
        lead, whole = self.tokenizer.decode([self.lead, self.lead + self.pending], clean_up_tokenization_spaces=False)
        return whole[len(lead) :]

    def _release(self, fresh: str, final: bool) -> str:
        text, self.pending = self.unsent + fresh, []
        if ends := [text.index(stop) for stop in self.stop_strings if stop in text]:
            self.stopped = True
            return text[: min(ends)]
        starts = [at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self.stop_strings)]
        cut = len(text) if final or not starts else starts[0]
        self.unsent = text[cut:]
        return text[:cut]
