"""The trainer, its checkpoints and its routing statistics."""

from .trainer import MoeTrainer, MoeTrainerMixin
