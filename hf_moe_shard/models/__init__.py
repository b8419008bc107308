"""The config, the model classes behind the Auto classes, checkpoint readers and the loss."""

from .classifier import SequenceClassifier
from .config import MoeShardConfig
from .encoder_decoder import EncoderDecoder
from .language_model import CausalLM
from .model import MoeShardModel
from .registry import MIXINS
from .tokenizer import load_tokenizer

MIXINS.update(
    AutoModel=MoeShardModel,
    AutoModelForCausalLM=CausalLM,
    AutoModelForImageTextToText=CausalLM,
    AutoModelForSequenceClassification=SequenceClassifier,
    AutoModelForSeq2SeqLM=EncoderDecoder,
)

__all__ = ["MoeShardConfig", "MoeShardModel", "SequenceClassifier", "load_tokenizer"]
