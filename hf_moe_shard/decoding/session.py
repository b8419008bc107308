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
from . import graph
from .changes import fingerprint, uncachable_adapter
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
    """One conversation with a model, whose cache is kept from one prompt to the next.

    It is not for use from several threads, except for `cancel`.

    Args:
        model: A causal language model loaded with a `MoeShardConfig`, with or without an adapter.
        tokenizer: Gives replies their text. `stop_strings` needs it.
        context_length: The most tokens that a prompt and its reply may hold. By default, the model's limit.
        compiled: True demands the compiled CPU step, or on a GPU a CUDA graph, and False forbids them. By default they
            run wherever they can.
    """

    def __init__(
        self, model: Any, tokenizer: Any = None, context_length: int | None = None, compiled: bool | None = None
    ) -> None:
        self.base: Any = model.get_base_model() if isinstance(model, PeftModel) else model
        if not isinstance(self.base, CausalLM):
            raise TypeError(
                "Session needs a causal language model loaded with config=MoeShardConfig.from_pretrained(...)"
            )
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
        """`compiled`, `graph` or `transformers`."""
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
        """Continue a prompt, computing only the tokens that the cache does not hold.

        Args:
            prompt_ids: The whole conversation so far.
            max_new_tokens: The longest reply.
            stop_token_ids: Tokens that end the reply. By default, the model's end tokens.
            stop_strings: Texts that end the reply, and are left out of it.
            on_token: Called with each token and its text. Text that was held back comes last, with a token of None.
            **sampling: `temperature` (0, the default, is greedy), `top_k`, `top_p`, `min_p`, `repetition_penalty`
                and `seed`.
        """
        prompt, sampler = self._checked(prompt_ids, self.context_length - 1), Sampler(**sampling)
        strings = [stop_strings] if isinstance(stop_strings, str) else list(stop_strings)
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        if strings and (self.tokenizer is None or not all(strings)):
            raise ValueError("stop_strings must not be empty strings, and need Session(model, tokenizer)")
        stops = set(end_tokens(self.base, self.tokenizer) if stop_token_ids is None else map(int, stop_token_ids))
        stream, tokens, pieces = TextStream(self.tokenizer, strings), list(prompt), []

        def emit(token: int | None, text: str) -> None:
            pieces.append(text)
            if on_token and (text or token is not None):
                on_token(token, text)

        self._cancelled, started = False, time.perf_counter()
        reused = self._reuse_cache(prompt, len(prompt) - 1)
        logits = self._prefill(prompt[reused:])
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
                logits = self._extend_cache([token], 1)
        emit(None, stream.finish())
        seconds = prompted - started, time.perf_counter() - prompted
        return Reply(tokens[len(prompt) :], "".join(pieces), reused, reason, len(prompt), *seconds)

    def score(self, token_ids: Sequence[int] | Tensor) -> list[float]:
        """The log-probability of each token after the first."""
        tokens = self._checked(token_ids, self.context_length)
        scores: list[float] = []
        self._reuse_cache(tokens, 0)
        for part in even_batches(tokens[:-1], min(self._forward.batch, max(64, SCORED_LOGITS // self.vocabulary))):
            logits = self._extend_cache(part, len(part))
            targets = torch.tensor(tokens[len(scores) + 1 :][: len(part)], device=logits.device)
            scores += (logits.gather(1, targets[:, None])[:, 0] - logits.logsumexp(1)).tolist()
        return scores

    def _prefill(self, tokens: list[int]) -> Tensor:
        parts = list(even_batches(tokens, self._forward.batch))
        for part in parts:
            logits = self._extend_cache(part, int(part is parts[-1]))
            if self._cancelled:
                break
        return logits

    def _extend_cache(self, tokens: list[int], wanted: int) -> Tensor:
        logits = self._forward.advance(tokens, len(self._cached_tokens), wanted)
        self._cached_tokens += tokens
        return logits

    def _reuse_cache(self, prompt: list[int], most: int) -> int:
        """Keep the cached tokens that start `prompt`, up to `most` of them, and say how many those are."""
        self._refresh()
        most = min(most, len(self._cached_tokens))
        shared = next((at for at in range(most) if self._cached_tokens[at] != prompt[at]), most)
        del self._cached_tokens[self._forward.rewind(shared, prompt) :]
        return len(self._cached_tokens)

    def _refresh(self) -> None:
        """Start again if the weights or the active adapters are not those that filled the cache."""
        if method := uncachable_adapter(self.model):
            raise ValueError(f"Session cannot apply {method} adapters; use generate()")
        self.model.eval()
        if (now := fingerprint(self.base)) == self._fingerprint:
            return
        self._cached_tokens: list[int] = []
        self._forward: Any = self._compiled_forward() or StockForward(self.model, self.context_length)
        self._fingerprint = now

    def _compiled_forward(self) -> Any:
        if self._compiled is not False and graph.accepts(self.base):
            return graph.GraphForward(self.model, self.context_length)
        if self._compiled is False or (self._compiled is None and self.device.type != "cpu"):
            return None
        from .acceptance import unmet_need
        from .compiled import CompiledForward

        if (need := unmet_need(self.base, self.context_length)) is None:
            return CompiledForward(self.base, self.context_length)
        notice = f"The compiled CPU step cannot run this model, since it needs {need}"
        if self._compiled:
            raise ValueError(notice)
        if notice not in self.notices:
            self.notices.append(notice)
            logger.warning(f"{notice}. The model's own forward, which is slower, runs instead.")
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
