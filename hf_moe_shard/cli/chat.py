"""`hf-moe-shard chat`"""

import signal
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import torch

from ..adapters import SavedAdapter
from ..decoding import Reply, Session
from ..decoding.sampling import Sampler
from .loading import attach, load_config, load_model, load_tokenizer

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


def run(options: Namespace) -> None:
    sampling = {name: value for name in _SAMPLING if (value := getattr(options, name)) is not None}
    Sampler(**sampling)
    saved = SavedAdapter.read(options.adapter) if options.adapter else None
    config, tokenizer = load_config(options, saved), load_tokenizer(options)
    if not tokenizer.chat_template:
        raise ValueError(f"{options.model} has no chat template; use an instruction-tuned model, or Session in Python")
    model = load_model(options, config, device_map=torch.accelerator.current_accelerator(check_available=True))
    model = attach(model, saved) if saved else model
    session = Session(model, tokenizer, options.context_length)

    history = [{"role": "system", "content": options.system}] if options.system else []
    for line in [options.prompt] if options.prompt is not None else _typed_lines():
        if line == "/reset" and options.prompt is None:
            del history[bool(options.system) :]
            continue
        messages = [*history, {"role": "user", "content": line}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        if len(ids) >= session.context_length and options.prompt is None:
            print(
                f"That makes {len(ids)} tokens, and the context holds {session.context_length}. /reset starts over.",
                file=sys.stderr,
            )
            continue
        reply = _answer(session, ids, options.max_new_tokens, sampling)
        history = [*messages, {"role": "assistant", "content": reply.text}]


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


def _answer(session: Session, ids: list[int], limit: int, sampling: dict[str, Any]) -> Reply:
    usual = signal.signal(signal.SIGINT, lambda *_: session.cancel())
    try:
        reply = session.generate(ids, limit, on_token=lambda _, text: print(text, end="", flush=True), **sampling)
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
    return reply
