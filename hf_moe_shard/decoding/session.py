"""`Session`: sampling, stopping, streaming and the context budget, over either forward."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor

from ..models.language_model import CausalLM
from .changes import fingerprint, learns_a_prompt
from .sampling import Sampler
from .stock import StockForward
from .text import TextStream

SCORED_LOGITS = 1 << 23

logger = logging.getLogger(__name__)


@dataclass
class Reply:
    token_ids: list[int]
    """The new tokens, a stop token included."""
    text: str
    """Without the stop token or string. Empty if the session has no tokenizer."""
    reused: int
    """Prompt tokens that were not computed again."""
    stop_reason: str
    """`stop_token`, `stop_string`, `length`, `context` or `cancelled`."""
    prompt_tokens: int
    prompt_seconds: float
    decode_seconds: float

    @property
    def prompt_tokens_per_second(self) -> float:
        return (self.prompt_tokens - self.reused) / max(self.prompt_seconds, 1e-9)

    @property
    def decode_tokens_per_second(self) -> float:
        """The first token comes with the prompt."""
        return max(len(self.token_ids) - 1, 0) / max(self.decode_seconds, 1e-9)


class Session:
    """One conversation with a model. It is not for use from several threads, except for `cancel`."""

    def __init__(
        self, model: Any, tokenizer: Any = None, context_length: int | None = None, compiled: bool | None = None
    ) -> None:
        """`compiled` demands or forbids the compiled CPU step, which by default runs wherever it can."""
        self.base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
        if not isinstance(self.base, CausalLM):
            raise TypeError(
                "Session needs a causal language model loaded with config=MoeShardConfig.from_pretrained(...)"
            )
        if learns_a_prompt(model):
            raise ValueError("Session cannot apply a learned prompt or prefix; use generate()")
        if self.base.sharding:
            raise ValueError("Session runs on one process; a sharded model has generate()")
        config = self.base.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or context_length or 4096
        if context_length is not None and not 2 <= context_length <= limit:
            raise ValueError(f"context_length must be between 2 and the model's {limit}, not {context_length}")
        self.model, self.tokenizer, self.context_length = model, tokenizer, context_length or limit
        self.vocabulary, self._compiled, self._cancelled = config.vocab_size, compiled, False
        self.notices: list[str] = []
        self._fingerprint: Any = None
        self._refresh()

    @property
    def device(self) -> torch.device:
        return self.base.device

    @property
    def forward(self) -> str:
        """`compiled` or `transformers`."""
        return self._forward.name

    def reset(self) -> None:
        """Forget and free the cache."""
        self._fingerprint = None
        self._refresh()

    def cancel(self) -> None:
        """End the reply in progress, at the next token or batch of the prompt."""
        self._cancelled = True

    def generate(
        self,
        prompt_ids: Sequence[int] | Tensor,
        max_new_tokens: int = 256,
        *,
        stop_token_ids: Sequence[int] | None = None,
        stop_strings: Sequence[str] | str = (),
        on_token: Callable[[int | None, str], None] | None = None,
        **sampling: Any,
    ) -> Reply:
        """`sampling` is `Sampler`'s fields. `on_token(token, text)` streams; held-back text comes last, with None."""
        prompt, sampler = self._checked(prompt_ids, self.context_length - 1), Sampler(**sampling)
        strings = [stop_strings] if isinstance(stop_strings, str) else list(stop_strings)
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        if strings and (self.tokenizer is None or not all(strings)):
            raise ValueError("stop_strings must not be empty strings, and need Session(model, tokenizer)")
        stops = set(end_tokens(self.base, self.tokenizer) if stop_token_ids is None else map(int, stop_token_ids))
        stream, tokens, pieces = TextStream(self.tokenizer, prompt, strings), list(prompt), []

        def emit(token: int | None, text: str) -> None:
            pieces.append(text)
            if on_token and (text or token is not None):
                on_token(token, text)

        self._cancelled, started = False, time.perf_counter()
        reused = self._resume(prompt[:-1])
        logits = self._read(prompt[reused:], self._forward.batch)
        prompted, reason = time.perf_counter(), None
        while reason is None:
            if self._cancelled:
                reason = "cancelled"
                break
            tokens.append(token := sampler.choose(logits[-1].cpu().numpy(), tokens))
            emit(token, "" if token in stops else stream.add(token))
            ends = {"stop_token": token in stops, "stop_string": stream.stopped}
            ends |= {
                "length": len(tokens) - len(prompt) == max_new_tokens,
                "context": len(tokens) == self.context_length,
            }
            reason = next((name for name, reached in ends.items() if reached), None)
            if reason is None and not self._cancelled:
                logits = self._advance([token], 1)
        emit(None, stream.finish())
        seconds = prompted - started, time.perf_counter() - prompted
        return Reply(tokens[len(prompt) :], "".join(pieces), reused, reason, len(prompt), *seconds)

    def score(self, token_ids: Sequence[int] | Tensor) -> list[float]:
        """The log-probability of each token after the first."""
        tokens = self._checked(token_ids, self.context_length)
        scores: list[float] = []
        self._resume([])
        for part in even_batches(tokens[:-1], min(self._forward.batch, max(64, SCORED_LOGITS // self.vocabulary))):
            logits = self._advance(part, len(part))
            targets = torch.tensor(tokens[len(scores) + 1 :][: len(part)], device=logits.device)
            scores += (logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)).tolist()
        return scores

    def _read(self, tokens: list[int], limit: int) -> Tensor:
        parts = list(even_batches(tokens, limit))
        for part in parts:
            logits = self._advance(part, int(part is parts[-1]))
            if self._cancelled:
                break
        return logits

    def _advance(self, tokens: list[int], wanted: int) -> Tensor:
        logits = self._forward.advance(tokens, len(self._held), wanted)
        self._held += tokens
        return logits

    def _resume(self, tokens: list[int]) -> int:
        """Keep what the cache shares with `tokens`."""
        self._refresh()
        differing = (at for at, (held, new) in enumerate(zip(self._held, tokens, strict=False)) if held != new)
        del self._held[self._forward.rewind(next(differing, min(len(self._held), len(tokens)))) :]
        return len(self._held)

    def _refresh(self) -> None:
        """Start again if the weights or the active adapters are not those that filled the cache."""
        self.model.eval()
        if (now := fingerprint(self.base)) == self._fingerprint:
            return
        self._held: list[int] = []
        self._forward: Any = self._compiled_forward() or StockForward(self.base, self.context_length)
        self._fingerprint = now

    def _compiled_forward(self) -> Any:
        if self._compiled is False or (self._compiled is None and self.device.type != "cpu"):
            return None
        from .compiled import CompiledForward
        from .description import Unsupported

        try:
            return CompiledForward(self.base, self.context_length)
        except Unsupported as reason:
            notice = f"The compiled CPU step cannot run this model, since {reason}"
            if self._compiled:
                raise ValueError(notice) from None
            if notice not in self.notices:
                self.notices.append(notice)
                logger.warning(f"{notice}. Its own forward, which is slower, runs instead.")
            return None

    def _checked(self, ids: Any, limit: int) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        ids = ids[0] if len(ids) == 1 and isinstance(ids[0], list) else ids
        if not ids:
            raise ValueError("The prompt is empty")
        if len(ids) > limit:
            raise ValueError(
                f"The prompt has {len(ids)} tokens, and the context of {self.context_length} has room for {limit}"
            )
        for token in ids:
            if not hasattr(token, "__index__") or not 0 <= token < self.vocabulary:
                raise ValueError(
                    f"The prompt must be one list of token ids below {self.vocabulary}, and holds {token!r:.40}"
                )
        return list(map(int, ids))


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """The model's, and the tokenizer's, which training may have taught it."""
    configured = model.generation_config.eos_token_id
    tokens = [*(configured if isinstance(configured, list) else [configured]), getattr(tokenizer, "eos_token_id", None)]
    return [token for token in dict.fromkeys(tokens) if token is not None]


def even_batches(tokens: list[int], limit: int) -> Iterator[list[int]]:
    """Of even size, as a short last one would cost nearly as much as a full one."""
    count = -(-len(tokens) // limit)
    return (tokens[len(tokens) * index // count : len(tokens) * (index + 1) // count] for index in range(count))
