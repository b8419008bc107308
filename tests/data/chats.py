"""Published chat templates on a tokenizer of single characters, and short ways to write a conversation."""

import json
import re
from itertools import groupby
from pathlib import Path

import trl
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from hf_moe_shard.data.examples import Columns, Row, to_example
from hf_moe_shard.data.images import Vision
from hf_moe_shard.data.tokens import Encoder

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
_CONTROL = r"<\|[\w:]+\|?>|<\w+\|>|<｜[^<>]+｜>|</?(?:think|tool_call|assistant|(?:start|end)_of_\w+)>|\[/?[A-Z_]+\]"


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def chat_tokenizer(source, **named):
    """Each control token in the template is one token. As in a base model, none of them is the end token."""
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *map(chr, range(128))])}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<pad>"))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(sorted(set(re.findall(_CONTROL, source))))
    named = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"} | named
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, **named)


def encoder(tokenizer, **options):
    return Encoder(tokenizer, Vision("", None, tokenizer), **options)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calls(arguments, name="dim"):
    return [{"id": "call12345", "type": "function", "function": {"name": name, "arguments": arguments}}]


RESULT = {"role": "tool", "content": "ok", "name": "dim", "tool_call_id": "call12345"}


def encode(using, row):
    return using.encode(to_example(Row("here", json.dumps(row)), Columns())[0])


def learned(using, row):
    """Each unbroken run of labels, as text."""
    runs = (groupby(tokens.labels.tolist(), lambda label: label != -100) for tokens in encode(using, row))
    return [using.tokenizer.decode(list(run)) for sequence in runs for trained, run in sequence if trained]


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True, parents=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
