"""The likeliest next tokens for a batch, from a cache, without sampling."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .changes import fingerprint, invocation_tokens, uncachable_adapter


class TopTokens(NamedTuple):
    token_ids: Tensor
    """`[batch, k]`, likeliest first; -1 in a masked row."""
    log_probs: Tensor
    """fp32, over the whole vocabulary; -inf in a masked row."""


class Candidates:
    """The likeliest next tokens for a batch, as tokens are added to it.

    If the weights or the active adapter change, the cache is computed again. On a sharded model, every rank makes the
    same number of calls.

    Args:
        model: A decoder-only or encoder-decoder model, with or without an adapter.
        source_ids: An encoder-decoder's source, `[batch, length]`.
        source_mask: The source's attention mask.
    """

    def __init__(self, model: Any, source_ids: Tensor | None = None, source_mask: Tensor | None = None) -> None:
        if model.config.is_encoder_decoder != (source_ids is not None):
            raise ValueError("source_ids are needed for an encoder-decoder model, and for no other")
        self.model, self.source_ids, self.source_mask = model.eval(), source_ids, source_mask
        self.ids: Tensor | None = None
        self.mask: Tensor | None = None
        self.cache = self.encoded = None
        self._fingerprint = self._checked_fingerprint()

    @torch.no_grad()
    def advance(
        self, ids: Tensor, k: int, attention_mask: Tensor | None = None, row_mask: Tensor | None = None
    ) -> TopTokens:
        """Add tokens to the batch, and give the likeliest tokens after them.

        Args:
            ids: `[batch, new]`, padded on the left.
            k: How many candidates each row gets.
            attention_mask: `[batch, new]`, 0 for padding.
            row_mask: `[batch]`, 0 for a row that gets no candidates.
        """
        vocabulary = self.model.config.get_text_config().vocab_size
        if not 1 <= k <= vocabulary:
            raise ValueError(f"k must be between 1 and {vocabulary}, not {k}")
        mask = torch.ones_like(ids) if attention_mask is None else attention_mask.long()
        live = torch.ones_like(ids[:, 0], dtype=torch.bool) if row_mask is None else row_mask.bool().to(ids.device)
        if (live & (mask[:, -1] == 0)).any():
            raise ValueError("A row ends in padding: pad on the left, or leave the row out with row_mask")
        every, mask = (
            new.clone() if old is None else torch.cat([old, new], dim=1)
            for old, new in ((self.ids, ids), (self.mask, mask))
        )
        self._drop_stale_cache()
        # If the forward fails, some layers may have advanced; the next call then starts from the tokens.
        cache, self.cache = self.cache, None
        out = self.model(**self._inputs(every if cache is None else ids, mask), cache=cache, use_cache=True)
        self.cache, self.ids, self.mask = out.cache, every, mask
        top = out.logits[:, -1].float().log_softmax(-1).topk(k)
        return TopTokens(
            top.indices.masked_fill(~live[:, None], -1), top.values.masked_fill(~live[:, None], -torch.inf)
        )

    def _checked_fingerprint(self) -> tuple:
        if method := "aLoRA" if invocation_tokens(self.model) else uncachable_adapter(self.model):
            raise ValueError(f"Candidates cannot apply {method} adapters; use generate()")
        return fingerprint(self.model)

    def _drop_stale_cache(self) -> None:
        now = self._checked_fingerprint()
        changed = torch.tensor(int(now != self._fingerprint), device=self.model.device)
        if getattr(self.model, "sharding", None):
            # A rank sees only its own shards, and every rank's cache depends on all of them.
            torch.distributed.all_reduce(changed)
        if changed:
            self.cache, self.encoded, self._fingerprint = None, None, now

    def _inputs(self, ids: Tensor, mask: Tensor) -> dict[str, Any]:
        if self.source_ids is None:
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            return {"input_ids": ids, "attention_mask": mask, "position_ids": positions, "logits_to_keep": 1}
        if self.encoded is None:
            self.encoded = self.model.get_encoder()(input_ids=self.source_ids, attention_mask=self.source_mask)
        source = {"encoder_outputs": self.encoded, "attention_mask": self.source_mask}
        return source | {"decoder_input_ids": ids, "decoder_attention_mask": mask}
