"""The config, the model classes behind the Auto classes, checkpoint readers and the loss."""

from .causal_lm import CausalLM
from .config import MoeShardConfig, load_tokenizer
from .model import MoeShardModel
from .registry import MIXINS

MIXINS.update(AutoModel=MoeShardModel, AutoModelForCausalLM=CausalLM, AutoModelForImageTextToText=CausalLM)

__all__ = ["MoeShardConfig", "MoeShardModel", "load_tokenizer"]
