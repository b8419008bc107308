"""`hf-moe-shard chat`"""

import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from ..adapters import SavedAdapter
from ..data.template import ChatTemplate
from ..decoding import Session
from ..decoding.sampling import Sampler
from .loading import add_end_tokens, attach, load_config, load_model, load_tokenizer

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def run(options: Namespace) -> None:
    sampling = {name: value for name in _SAMPLING if (value := getattr(options, name)) is not None}
    Sampler(**sampling)  # Refuses bad values before the slow load.
    saved = SavedAdapter.read(options.adapter) if options.adapter else None
    config, tokenizer = load_config(options, saved), load_tokenizer(options)
    if not tokenizer.chat_template:
        raise ValueError(f"{options.model} has no chat template; use an instruction-tuned model, or Session in Python")
    model = load_model(options, config, device_map=torch.accelerator.current_accelerator(check_available=True))
    model = attach(model, saved) if saved else model
    template = ChatTemplate(tokenizer)
    add_end_tokens(model, template.stop_token_ids)
    session = Session(model, tokenizer, options.context_length)

    history = [{"role": "system", "content": options.system}] if options.system else []
    for line in [options.prompt] if options.prompt is not None else _typed_lines():
        if line == "/reset" and options.prompt is None:
            del history[bool(options.system) :]
            continue
        messages = [*history, {"role": "user", "content": line}]
        ids = template.apply(messages, add_generation_prompt=True, tokenize=True, return_dict=False)
        if len(ids) >= session.context_length and options.prompt is None:
            print(
                f"That makes {len(ids)} tokens, and the context holds {session.context_length}. /reset starts over.",
                file=sys.stderr,
            )
            continue
        printer = _Printer(*template.reasoning_marks())
        _reply(session, ids, options.max_new_tokens, sampling, printer)
        history = [*messages, {"role": "assistant", "content": printer.answer}]


class _Printer:
    """Sends a reply's reasoning to stderr, and its `answer`, which is all that the history keeps, to stdout."""

    def __init__(self, before_reasoning: str | None, before_answer: list[str]) -> None:
        self.openings, self.before_answer = [before_reasoning or "", *before_answer], before_answer
        self.reasoning, self.answer, self.answering = "", "", before_reasoning is None

    def __call__(self, token: int | None, piece: str) -> None:
        if not self.answering:
            text = self.reasoning = (self.reasoning + piece).lstrip()
            mark = next((mark for mark in self.before_answer if mark in text), None)
            self.answering = bool(mark) or not any(o.startswith(text) or text.startswith(o) for o in self.openings)
            if mark or not self.answering:
                print(piece, end="\n" * self.answering, flush=True, file=sys.stderr)
            piece = text.partition(mark)[2] if mark else text * self.answering
        piece = piece if self.answer else piece.lstrip("\n")
        self.answer += piece
        print(piece, end="", flush=True)


def _typed_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        print("Ctrl-C ends a reply, /reset forgets the chat, and Ctrl-D or /exit leaves.", file=sys.stderr)
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        except KeyboardInterrupt:
            print(file=sys.stderr)
            continue
        if line == "/exit":
            return
        if line:
            yield line


def _reply(session: Session, ids: list[int], limit: int, sampling: dict[str, Any], printer: _Printer) -> None:
    usual = signal.signal(signal.SIGINT, lambda *_: session.cancel())
    try:
        reply = session.generate(ids, limit, on_token=printer, **sampling)
    finally:
        signal.signal(signal.SIGINT, usual)
    cut = {"length": "; cut at --max_new_tokens", "context": "; cut by the context", "cancelled": "; stopped"}
    print(flush=True)
    print(
        f"[prompt: {reply.prompt_tokens} tokens, {reply.reused} reused, {reply.prompt_tokens_per_second:.0f}/s; "
        f"reply: {len(reply.token_ids)} tokens, "
        f"{reply.decode_tokens_per_second:.1f}/s{cut.get(reply.stop_reason, '')}]",
        file=sys.stderr,
    )
