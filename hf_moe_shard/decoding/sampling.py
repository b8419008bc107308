"""Choosing the next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_FIRST_GUESS = 256


@dataclass
class Sampler:
    temperature: float = 0.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        rules = {
            "temperature": (0 <= self.temperature < math.inf, "at least 0"),
            "top_k": (isinstance(self.top_k, int) and self.top_k >= 0, "a whole number, or 0 for no limit"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "min_p": (0 <= self.min_p <= 1, "between 0 and 1"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ValueError(f"{name} must be {rule}, not {getattr(self, name)!r}")
        self.random = np.random.default_rng(self.seed)

    def choose(self, logits: np.ndarray, history: Sequence[int]) -> int:
        tokens, chances = self.candidates(logits, history)
        return int(tokens[0] if len(tokens) == 1 else self.random.choice(tokens, p=chances))

    def candidates(self, logits: np.ndarray, history: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that may come next, and their probabilities. Filters act in Transformers' order."""
        if self.repetition_penalty != 1:
            logits, seen = logits.copy(), np.asarray(history)
            logits[seen] *= np.where(logits[seen] < 0, self.repetition_penalty, 1 / self.repetition_penalty)
        best = logits.argmax()
        if not np.isfinite(logits[best]):
            raise FloatingPointError("head: the model gave logits that are not finite")
        if self.temperature == 0:
            return np.array([best]), np.ones(1)
        tokens = _top(logits, self.top_k) if self.top_k else np.arange(len(logits))
        weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self.temperature)
        if self.top_p < 1:
            # Sorting a whole vocabulary takes as long as the model does, and a few tokens usually hold the mass.
            needed, order = self.top_p * weights.sum(), _top(weights, _FIRST_GUESS)
            order = order if weights[order].sum() >= needed else _top(weights, len(weights))
            order = order[: np.searchsorted(weights[order].cumsum(), needed) + 1]
            tokens, weights = tokens[order], weights[order]
        kept = weights >= self.min_p
        return tokens[kept], weights[kept] / weights[kept].sum()


def _top(values: np.ndarray, count: int) -> np.ndarray:
    """Indices, largest first."""
    picked = np.argpartition(-values, count)[:count] if count < len(values) else np.arange(len(values))
    return picked[np.argsort(-values[picked], kind="stable")]
