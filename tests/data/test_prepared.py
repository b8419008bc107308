import csv
import gzip
import json
import random
from pathlib import Path

import pytest
from datasets import Dataset

from hf_moe_shard.data import prepared
from hf_moe_shard.data.prepared import prepare
from hf_moe_shard.data.sources import Source
from hf_moe_shard.data.tokens import Encoder
from tests.data.chats import assistant, chat_tokenizer, encoder, template, user, write_rows

WORDS = ["007", "NA", "1.50", "null", "2024-01-02", '"', "'", ",", ";", "\t", "\n", " ", "[", "{}", "\\", "word"]
TOOL = {"name": "dim", "description": "Dims."}
OURS = encoder(chat_tokenizer(template("qwen2_5")))


def tokens(*names, **options):
    data = prepare(Source(list(map(str, names))), OURS, slice(None), quiet=True, **options).dataset()
    return [(row["input_ids"], row["labels"]) for row in data]


def in_every_source(rows, folder):
    """The names by which to read them back."""
    folder.mkdir()
    half, cells = len(rows) // 2, [{k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows]
    yield [write_rows(folder / "all.jsonl", rows)]
    yield [write_rows(folder / "shards/a.jsonl", rows[:half]), write_rows(folder / "shards/b.jsonl", rows[half:])]
    yield from ([folder / "shards"], [folder / "shards/*.jsonl"])
    (folder / "all.jsonl.gz").write_bytes(gzip.compress((folder / "all.jsonl").read_bytes()))
    (folder / "all.json").write_text("\ufeff" + json.dumps(rows, indent=2), "utf-8", newline="\r\n")
    for name, delimiter in (("all.csv", ","), ("all.tsv", "\t")):
        with (folder / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter, quoting=csv.QUOTE_ALL)
            writer.writeheader()
            writer.writerows(cells)
    dataset = Dataset.from_list(rows)
    dataset.to_parquet(folder / "all.parquet")
    dataset.save_to_disk(folder / "saved")
    (folder / "repo").mkdir()
    dataset.to_parquet(folder / "repo/part.parquet")
    (folder / "repo/README.md").write_text("---\nconfigs:\n- config_name: default\n  data_files: part.parquet\n---\n")
    names = "all.jsonl.gz", "all.json", "all.csv", "all.tsv", "all.parquet", "saved", "repo"
    yield from ([folder / name] for name in names)


def as_messages(system, turns):
    return [{"role": "system", "content": system}, *((assistant if n % 2 else user)(t) for n, t in enumerate(turns))]


def by_trl(chats, **settings):
    """With the marks that TRL has put into this template by hand."""
    options = {"chat_template": template("qwen2_5_training"), "return_assistant_tokens_mask": True} | settings
    outputs = (OURS.tokenizer.apply_chat_template(chat, **options) for chat in chats)
    pairs = ((output["input_ids"], output["assistant_masks"]) for output in outputs)
    return [(ids, [token if on else -100 for token, on in zip(ids, mask, strict=True)]) for ids, mask in pairs]


def text(chance):
    return "".join(chance.choices(WORDS, k=chance.randint(0, 4))) + chance.choice(WORDS[:5])


FORMS = {
    "messages": lambda system, turns: {"messages": as_messages(system, turns)},
    "parts": lambda system, turns: {
        "messages": [
            m | {"content": [{"type": "text", "text": part} for part in (m["content"][:1], m["content"][1:])]}
            for m in as_messages(system, turns)
        ]
    },
    "sharegpt": lambda system, turns: {
        "system": system,
        "conversations": [{"from": "gpt" if n % 2 else "human", "value": turn} for n, turn in enumerate(turns)],
    },
    "alpaca": lambda system, turns: {
        "system": system,
        "history": [turns[n : n + 2] for n in range(0, len(turns) - 2, 2)],
        **dict(zip(("instruction", "input"), turns[-2].split("\n", 1), strict=True)),
        "output": turns[-1],
    },
    "prompt": lambda system, turns: {
        "prompt": as_messages(system, turns)[:2],
        "completion": as_messages(system, turns)[2:],
    },
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("form", FORMS)
def test_conversations_give_the_same_tokens_from_every_source_and_form(form, seed, tmp_path):
    chance = random.Random(seed)
    chats = [(text(chance), [f"x\n{text(chance)}" for _ in range(2 * chance.randint(1, 3))]) for _ in range(6)]
    expected = by_trl(as_messages(*chat) for chat in chats)
    for names in in_every_source([FORMS[form](*chat) for chat in chats], tmp_path / "data"):
        assert tokens(*names) == expected, names


@pytest.mark.parametrize("form", ["objects", "json text", "function_call", "sharegpt"])
def test_so_do_tool_calls(form, tmp_path):
    chance = random.Random(0)
    given = [{"name": "dim", "arguments": {f"key{n}": text(chance), "level": n}} for n in range(4)]

    def chat(**reply):
        return [user("hi"), assistant("", **reply), {"role": "tool", "content": "ok"}, assistant("done")]

    def row(call):
        as_text = call | {"arguments": json.dumps(call["arguments"], separators=(",", ":"))}
        shared = zip(
            ("human", "function_call", "observation", "gpt"), ("hi", json.dumps(call), "ok", "done"), strict=True
        )
        return {
            "objects": {"messages": chat(tool_calls=[{"function": call}]), "tools": tools},
            "json text": {"messages": chat(tool_calls=[{"function": as_text}]), "tools": tools},
            "function_call": {"messages": chat(function_call=as_text), "functions": [TOOL]},
            "sharegpt": {"conversations": [{"from": a, "value": b} for a, b in shared], "tools": json.dumps([TOOL])},
        }[form]

    # Arrow keeps one order of keys for all rows, so the one that they share comes first.
    given = [call | {"arguments": dict(reversed(call["arguments"].items()))} for call in given]
    tools = [{"type": "function", "function": TOOL}]
    expected = by_trl((chat(tool_calls=[{"function": call}]) for call in given), tools=tools)
    for names in in_every_source(list(map(row, given)), tmp_path / "data"):
        assert tokens(*names) == expected, names


def test_so_does_plain_text(tmp_path):
    chance, encode = random.Random(0), OURS.tokenizer.encode
    pairs = [(text(chance), text(chance).replace("\n", "")) for _ in range(8)]
    expected = [(encode(f"{a}{b}</s>"), [-100] * len(a) + encode(f"{b}</s>")) for a, b in pairs]
    for names in in_every_source([{"prompt": a, "completion": b} for a, b in pairs], tmp_path / "pairs"):
        assert tokens(*names) == expected, names
    (tmp_path / "lines.txt").write_text("\r\n\r\n".join(b for _, b in pairs))
    for names in [[tmp_path / "lines.txt"], *in_every_source([{"text": b} for _, b in pairs], tmp_path / "texts")]:
        assert tokens(*names) == [(encode(f"{b}</s>"),) * 2 for _, b in pairs], names


def test_workers_keep_the_order_and_name_a_bad_row(tmp_path, monkeypatch, token_cache):
    monkeypatch.setattr(prepared, "CHUNK_ROWS", 3)
    chats = [[user("x" * n), assistant(str(n))] for n in range(1, 40)]
    rows = [{"messages": chat} for chat in chats]
    assert tokens(write_rows(tmp_path / "a.jsonl", rows), workers=2) == by_trl(chats)
    with pytest.raises(ValueError, match=r"^\S+b.jsonl, line 40: expected one of"):
        tokens(write_rows(tmp_path / "b.jsonl", [*rows, {"question": "x"}]), workers=2)
    assert len(list(token_cache.rglob("*.arrow"))) == 1


def test_tokens_are_made_again_only_after_a_change(tmp_path, monkeypatch):
    path, made, encode = write_rows(tmp_path / "a.jsonl", [{"text": "abc"}]), [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda *arguments: made.append(1) or encode(*arguments))
    assert tokens(path) == tokens(path) and len(made) == 1
    Path(path).write_text(Path(path).read_text().replace("abc", "abd"))
    assert tokens(path)[0][0] == OURS.tokenizer.encode("abd</s>")
    other = encoder(chat_tokenizer(template("qwen2_5"), eos_token="<|im_end|>"))
    assert prepare(Source([path]), other, slice(None)).dataset()[0]["input_ids"][-1] == other.tokenizer.eos_token_id


def test_copies_of_an_example_are_held_out_together(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"text": str(n % 20)} for n in range(60)])
    parts = prepare(Source([path]), OURS, slice(None)).hold_out(0.25, seed=1)
    rest, held = ({tuple(ids) for ids in part.dataset()["input_ids"]} for part in parts)
    assert (len(rest), len(held), len(parts[1].rows)) == (15, 5, 15) and not rest & held
