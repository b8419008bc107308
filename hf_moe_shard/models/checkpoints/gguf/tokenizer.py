"""A tokenizer from a GGUF file's metadata, which gives the tokens that llama.cpp gives."""

from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.integrations.gguf import gguf_tokenizer_mapping as stock

from ..entries import CheckpointError
from .file import Header

_CONTROL, _USER_DEFINED = 3, 4
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_STOCK = stock.GGUF_PRE_TOKENIZER_SPLITS
_SPLITS = {name: [pattern] for name, pattern in _STOCK.items()} | {
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), (_GPT2,)),
    **dict.fromkeys(("refact", "starcoder", "smollm"), (r"\p{N}", _GPT2)),
    "default": [r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"],
    "glm4": [_STOCK["llama3"]],
    "kimi-k2": [r"\p{Han}+|" + _STOCK["gpt-4o"].replace(r"\p{M}]", r"\p{M}&&[^\p{Han}]]").replace(r"\n/]", r"\n]")],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    ],
    "deepseek-llm": [
        r"[\r\n]",
        # Cased letters, but for lower-case Armenian and Georgian, and some rare and mathematical ones.
        r"\s?[\p{LC}&&[^" + "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\uab68\U00010570-\U000105bc"
        "\U00010d50-\U00010d85\U00016e40-\U0001df2a]]+",
        r"\s?[!-/:-~" + "\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+\z",
        "[\u0800-\u9fa5\uac00-\ud7ff]+",
        r"\p{N}+",
    ],
}
"""By the name of a pre-tokenizer, the patterns that cut text into words, each within the words of the one before."""
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "tekken", "pixtral")
"""These start a text with BOS, and take a word that is in the vocabulary whole, whatever the merges say."""


def read_tokenizer(header: Header) -> PreTrainedTokenizerFast:
    metadata = header.metadata
    fields, options = (
        {name: metadata[f"tokenizer.{key}"] for key, name in names.items() if f"tokenizer.{key}" in metadata}
        for names in stock.GGUF_TOKENIZER_MAPPING.values()
    )
    if "tokens" not in fields or "tokenizer_type" not in fields:
        raise CheckpointError("load: the GGUF file has no tokenizer")
    kind, split = fields["tokenizer_type"], fields.get("pre_tokenizer_type", "default")
    if kind == "gpt2":
        backend = _byte_level(fields, split)
    else:
        backend, _ = stock.convert_gguf_tokenizer(metadata["general.architecture"], fields)
    if kind == "llama":
        # Transformers adds no space before a text that starts with one, and llama.cpp does.
        prefix = normalizers.Prepend("\u2581" if fields.get("add_prefix_space", True) else "")
        backend.normalizer = normalizers.Sequence([prefix, normalizers.Replace(" ", "\u2581")])
        backend.pre_tokenizer = None
    for role in ("bos", "eos", "unk", "pad"):
        # llama.cpp ignores an id outside the vocabulary, such as -1 for no token.
        if (index := fields.get(f"{role}_token_id", -1)) in range(len(fields["tokens"])):
            options[f"{role}_token"] = fields["tokens"][index]
    if kind == "gemma4" or "add_bos_token" not in options:
        options["add_bos_token"] = kind in ("gemma4", "llama") or split in _LIKE_LLAMA3
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def _byte_level(fields: dict[str, Any], split: str) -> Tokenizer:
    """Transformers' converter respells added tokens as bytes, and so loses OLMoE's spaces and DeepSeek's roles."""
    if split not in _SPLITS:
        raise CheckpointError(f"load: the GGUF file's pre-tokenizer {split!r} is not supported")
    vocabulary = {token: index for index, token in enumerate(fields["tokens"])}
    whole_words = split in (*_LIKE_LLAMA3, "glm4")
    backend = Tokenizer(models.BPE(vocabulary, stock.get_merges(fields), ignore_merges=whole_words))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()
    typed = zip(fields["tokens"], fields.get("token_type", ()), strict=False)
    added = [(token, kind == _CONTROL) for token, kind in typed if kind in (_CONTROL, _USER_DEFINED)]
    backend.add_tokens([AddedToken(token, special=special, normalized=False) for token, special in added])
    return backend
