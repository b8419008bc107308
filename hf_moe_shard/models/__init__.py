"""The model classes behind the Auto classes, with their loading, attention and loss."""

from .classifier import SequenceClassifier
from .encoder_decoder import EncoderDecoder
from .model import MoeShardModel
from .tokenizer import load_tokenizer
