"""From an example to its tokens and labels."""

from bisect import bisect_right
from dataclasses import dataclass
from datetime import date
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from .examples import Example
from .images import Image, Vision, locate
from .messages import Message, image_parts
from .template import ChatTemplate, Span, shared_start

IGNORED = -100


class Tokens(NamedTuple):
    """One sequence. `labels[i]` is what the model should write at position `i`, which need not be `input_ids[i]`."""

    input_ids: np.ndarray
    labels: np.ndarray
    images: list[Image]
    images_end: int = 0
    """The position after the last image's tokens."""


@dataclass
class Encoder:
    """Tokenizes examples.

    Args:
        tokenizer: The model's, with its chat template.
        vision: What turns images into tokens.
        day: The date that the template writes.
        assistant_only: Learn only the assistant's turns. By default that holds for conversations.
        completion_only: Leave an example's prompt out of the loss.
        template_marks: Take the assistant's text from `{% generation %}` marks, as TRL does, where they suffice.
    """

    tokenizer: Any
    vision: Vision
    day: date | None = None
    assistant_only: bool | None = None
    completion_only: bool = True
    template_marks: bool = False

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.day)

    def encode(self, example: Example, folder: str = ".") -> list[Tokens]:
        """Usually one sequence: see `ChatTemplate.replies`. Relative image paths start from `folder`."""
        if not example.is_conversation:
            return [self._plain_text(example)]
        if not self.tokenizer.chat_template:
            raise ValueError("this is a conversation, but the model has no chat template: pass --chat_template_path")
        messages = example.prompt + example.completion
        if has_images := any(image_parts(messages)):
            # A missing tower is a better reason than the template's complaint would be.
            _ = self.vision.processor
        has_context = not all(message.get("weight", 1) for message in messages)
        if self.assistant_only is False and has_context:
            raise ValueError("a turn is marked as context only, which --assistant_only_loss false would learn")
        if self.assistant_only is False or (self.template_marks and not has_context and not has_images):
            return [self._whole(example, messages, folder)]
        first = len(example.prompt) if self.completion_only else 0
        turns = [at for at, m in enumerate(messages) if at >= first and m["role"] == "assistant" and m.get("weight", 1)]
        if not turns:
            raise ValueError("there is no assistant turn to learn; --assistant_only_loss false learns every turn")
        if any(image_parts([messages[at] for at in turns])):
            raise ValueError("an assistant's turn holds an image, which a language model cannot learn to write")
        replies = self.template.replies(messages, turns, example.settings)
        return [self._labelled(text, spans, messages[:count], folder) for count, text, spans in replies][::-1]

    def fingerprint(self) -> list[Any]:
        """What changes whenever the tokens may have."""
        tokenizer = self.tokenizer
        state = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        dated = str(self.day) if "strftime_now" in str(tokenizer.chat_template) else None
        loss = self.assistant_only, self.completion_only, self.template_marks
        return [state, tokenizer.special_tokens_map, tokenizer.chat_template, dated, loss]

    def _plain_text(self, example: Example) -> Tokens:
        if self.assistant_only:
            raise ValueError("--assistant_only_loss needs conversations, and this is plain text")
        bos, eos = self.tokenizer.bos_token, self.tokenizer.eos_token or ""
        text = example.prompt + example.completion.removesuffix(eos) + eos
        # Text that was rendered beforehand has its first token already.
        encode = partial(self.tokenizer.encode, add_special_tokens=not (bos and text.startswith(bos)), verbose=False)
        labels = np.array(ids := encode(text), np.int32)
        if example.prompt and self.completion_only:
            labels[: len(shared_start(ids, encode(example.prompt)))] = IGNORED
        return Tokens(np.array(ids, np.int32), labels, [])

    def _whole(self, example: Example, messages: list[Message], folder: str) -> Tokens:
        """Every token after the prompt, or those of them that the template marks."""
        text, prompt = self.template.render(messages, example.settings).text, ""
        if example.prompt and self.completion_only:
            prompt = self.template.apply(example.prompt, add_generation_prompt=True, **example.settings)
        tokens = self._labelled(text, [Span(len(shared_start(text, prompt)), len(text), 0, "")], messages, folder)
        if self.assistant_only is not False:
            output = self.template.apply(messages, tokenize=True, return_assistant_tokens_mask=True, **example.settings)
            if not any(output["assistant_masks"]):
                raise ValueError("--template_marks needs an assistant's turn in {% generation %} marks")
            tokens.labels[np.logical_not(output["assistant_masks"])] = IGNORED
        return tokens

    def _labelled(self, text: str, spans: list[Span], messages: list[Message], folder: str) -> Tokens:
        images = [locate(part["image"], folder) for part in image_parts(messages)]
        places = self.vision.expansions(text, images) if images else []
        for start, end, tokens in reversed(places):
            text = text[:start] + tokens + text[end:]
        output = self.tokenizer(text, add_special_tokens=False, return_attention_mask=False, verbose=False)
        if not output.is_fast:
            raise ValueError("conversations need a fast tokenizer, which says where each token lies in the text")
        ids, located = np.array(output["input_ids"], np.int32), output.encodings[0].token_to_chars

        def token_at(position: int, whole: bool = False) -> int:
            """The token that holds a character. With `whole`, not a word's that began before it."""
            position += sum(len(tokens) - (end - start) for start, end, tokens in places if end <= position)
            at = bisect_right(range(len(ids)), position, key=lambda index: located(index)[1])
            return at + (whole and at < len(ids) and bool(text[located(at)[0] : position].strip()))

        labels = np.full_like(ids, IGNORED)
        for span in spans:
            learned = slice(token_at(span.start), token_at(span.end, whole=True))
            labels[learned] = ids[learned]
            if span.stop:
                labels[token_at(span.stop_at, whole=True)] = self.tokenizer.convert_tokens_to_ids(span.stop)
        for start, end, _ in places:
            labels[token_at(start) : token_at(end)] = IGNORED
        return Tokens(ids, labels, images, token_at(places[-1][1]) if places else 0)
