"""Tokenizers read from GGUF files, against llama.cpp's test vectors and against llama.cpp."""

import json
import os
import random
import struct

import pytest

from hf_moe_shard import load_tokenizer
from hf_moe_shard.models.checkpoints import gguf
from tests import llama_cpp

SEPARATOR = "\n__ggml_vocab_test__\n"
# OLMoE's vocabulary is GPT-NeoX's, as MPT's is, and Granite's is Refact's.
VOCABULARIES = ["mpt", "refact", "qwen2", "qwen35", "gemma-4", "deepseek-llm", "llama-spm", "llama-bpe"]


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    return llama_cpp.unpack(tmp_path_factory.mktemp("llama")) / "models"


def texts_of(file):
    return file.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)


@pytest.mark.parametrize("name", VOCABULARIES)
def test_llama_cpps_vectors(vocabularies, name):
    file = vocabularies / f"ggml-vocab-{name}.gguf"
    tokenizer, texts = load_tokenizer(vocabularies, file.name), texts_of(file)
    expected = [list(map(int, line.split())) for line in file.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert dict(zip(texts, tokenizer(texts, add_special_tokens=False).input_ids, strict=True)) == dict(
        zip(texts, expected, strict=True)
    )
    assert [tokenizer.decode(ids) for ids in expected] == texts
    assert len(tokenizer) <= len(gguf.read_header([str(file)]).metadata["tokenizer.ggml.tokens"])


def tokenizer_of(pre, tokens, merges=(), types=None, **ids):
    fields = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": merges, "token_type": types or [], **ids}
    return gguf.read_tokenizer(gguf.Header({f"tokenizer.ggml.{key}": value for key, value in fields.items()}, {}))


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-4o", ["camel", "Case", " I'm", " ", "123", "45", "我们", "./\n/"]),
        ("glm4", ["camelCase", " I", "'m", " ", "123", "45", "我们", "./\n", "/"]),
        ("kimi-k2", ["camel", "Case", " I'm", " ", "123", "45", "我们", "go", "./\n", "/"]),
        ("deepseek-v3", ["camelCase", " I", "'m", " ", "123", "45", "我们", "go", ".py", "./\n", "/"]),
    ],
)
def test_words_of_the_pre_tokenizers_that_have_no_vectors(pre, words):
    text = "".join(words)
    pieces = tokenizer_of(pre, ["a"]).backend_tokenizer.pre_tokenizer.pre_tokenize_str(text)
    assert [text[start:end] for _, (start, end) in pieces] == words


def test_deepseeks_roles_stay_whole():
    roles = ["<\uff5cUser\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"]
    tokenizer = tokenizer_of("deepseek-v3", [*roles, "a"], types=[4, 3, 1])
    assert tokenizer("a".join(roles)).input_ids == [0, 2, 1] and len(tokenizer) == 3
    assert tokenizer.decode([0, 2, 1]) == "a".join(roles)
    assert tokenizer.decode([0, 2, 1], skip_special_tokens=True) == f"{roles[0]}a"


@pytest.mark.parametrize("outside", [-1, 2, 2**32 - 1])
def test_an_id_outside_the_vocabulary_names_no_token(outside):
    tokenizer = tokenizer_of("qwen2", ["a", "b"], eos_token_id=0, padding_token_id=outside)
    assert (tokenizer.eos_token, tokenizer.pad_token) == ("a", None)


def test_an_unknown_pre_tokenizer_is_refused_by_name():
    with pytest.raises(ValueError, match="pre-tokenizer 'viking'"):
        tokenizer_of("viking", ["a"])


@pytest.mark.skipif(not os.environ.get("LLAMA_CPP_BIN"), reason="LLAMA_CPP_BIN is not set")
@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        *(("qwen35", "qwen35", pre) for pre in ("qwen35", "gpt-4o", "glm4", "deepseek-v3", "kimi-k2", "default")),
        ("mpt", "mpt", "olmo"),
        *((name, "", "") for name in ("deepseek-llm", "gemma-4", "llama-spm")),
    ],
)
def test_seeded_text_beside_llama_cpp(vocabularies, tmp_path, name, old, new):
    """A vocabulary is given another's pre-tokenizer, where the archive has none with that one."""
    file = vocabularies / f"ggml-vocab-{name}.gguf"
    old, new = (b"tokenizer.ggml.pre" + struct.pack("<IQ", 8, len(pre)) + pre.encode() for pre in (old, new))
    assert old == new or old in file.read_bytes()
    (tmp_path / "model.gguf").write_bytes(file.read_bytes().replace(old, new))
    tokenizer = load_tokenizer(tmp_path, "model.gguf")
    pieces = [
        *texts_of(file),
        tokenizer.eos_token,
        "camelCase",
        "./src/a.py",
        "1234567",
        "\r\n",
        "日本語のテキスト",
        "한국어",
    ]
    text = "".join(random.Random(0).choices(pieces, k=400)) + "."
    (tmp_path / "text").write_bytes(text.encode())
    flags = ["-m", tmp_path / "model.gguf", "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable"]
    ours, theirs = tokenizer(text).input_ids, json.loads(llama_cpp.program("tokenize", *flags))
    assert tokenizer.convert_ids_to_tokens(ours) == tokenizer.convert_ids_to_tokens(theirs)
