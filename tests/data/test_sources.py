import csv
import gzip
import io
import json

import pytest
from datasets import Dataset, DatasetDict, load_dataset

from hf_moe_shard.data.examples import Columns, to_example
from hf_moe_shard.data.prepared import prepare
from hf_moe_shard.data.sources import Source
from tests.data.chats import assistant, chat_tokenizer, encoder, learned, template, user, write_rows

CLEAN = [{"prompt": "007", "completion": "NA"}, {"prompt": 'Say "é, ü";\nthen', "completion": "1.50"}]
CSV = 'prompt,completion\n007,NA\n"Say ""é, ü"";\nthen",1.50\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)


def table_of(prompt, completion):
    csv.writer(table := io.StringIO()).writerows([["prompt", "completion"], [prompt, completion]])
    return table.getvalue()


def read(tmp_path, name, text, **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return examples(tmp_path / name, **options)


def examples(*names, **options):
    source = Source(list(map(str, names)), **options)
    found = (to_example(row, source.columns)[0] for row in source)
    return [{"prompt": e.prompt, "completion": e.completion} if e.prompt else e.completion for e in found]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("a.csv", 'Exported data;\n;\n Prompt ;COMPLETION\n\n007;NA\n;\n"Say ""é, ü"";\nthen";1.50\n\n'),
        ("a.tsv", 'id\tcompletion\tprompt\n1\tNA\t007\n2\t1.50\t"Say ""é, ü"";\nthen"'),
        ("a.tsv", 'prompt\tcompletion\n"007"\t"NA"\n""\t""\n"Say ""é, ü"";\nthen"\t"1.50"'),
        ("a.jsonl", JSONL),
        ("a.jsonl", "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").replace('"prompt"', '"Prompt"')),
        ("a.json", JSONL.replace('"1.50"', "1.50")),
        ("a.json", json.dumps(CLEAN, indent=2)),
    ],
)
def test_a_file_as_people_save_it(tmp_path, name, text):
    assert read(tmp_path, name, text) == CLEAN


def test_another_encoding_must_be_named(tmp_path):
    for encoding in ("utf-16", "cp1252"):
        assert read(tmp_path, "a.csv", CSV.encode(encoding), encoding=encoding) == CLEAN
        with pytest.raises(ValueError, match="not utf-8 text; name its encoding with --encoding"):
            read(tmp_path, "a.csv", CSV.encode(encoding))


def test_a_json_array_longer_than_one_read(tmp_path):
    texts = [f'{n}]}}, "' + "x" * 3000 for n in range(1000)]
    assert read(tmp_path, "a.json.gz", gzip.compress(json.dumps([{"text": t} for t in texts]).encode())) == texts


def test_a_folder_loses_no_file_and_keeps_its_splits_apart(tmp_path):
    for name in ("sales", "more/support", "training_manual"):
        write_rows(tmp_path / f"{name}.jsonl", [{"text": name}])
    (tmp_path / "zips.csv").write_text("text\n02134\n")
    (tmp_path / "LICENSE.txt").write_text("Not data")
    assert examples(tmp_path) == ["more/support", "sales", "training_manual", "02134"]
    with pytest.raises(ValueError, match="has no split named test"):
        examples(tmp_path, role="test")
    write_rows(tmp_path / "test.jsonl", [{"text": "test"}])
    with pytest.raises(ValueError, match=r"test\.jsonl looks held out, but .* names no split"):
        examples(tmp_path)
    assert examples(tmp_path / "t*.jsonl") == ["test", "training_manual"]
    for name in ("train-00000-of-00002", "train-00001-of-00002", "dev"):
        write_rows(tmp_path / f"named/{name}.jsonl", [{"text": name[-10:]}])
    assert examples(tmp_path / "named") == ["0-of-00002", "1-of-00002"]
    assert examples(tmp_path / "named", split="validation") == ["dev"]


def test_a_linked_folder_is_read_once_and_a_broken_link_is_named(tmp_path):
    for name in ("data/own/a", "elsewhere/b"):
        write_rows(tmp_path / f"{name}.jsonl", [{"text": name}])
    links = {"data/again": "data/own", "data/shared": "elsewhere", "data/twice": "elsewhere", "elsewhere/up": "."}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert examples(tmp_path / "data") == ["data/own/a", "elsewhere/b"]
    (tmp_path / "data/own/c.jsonl").symlink_to("gone")
    for name in ("data", "data/own/*.jsonl"):
        with pytest.raises(ValueError, match=r"c\.jsonl cannot be read"):
            examples(tmp_path / name)


@pytest.mark.parametrize("split", ["train[:50%]", "train[3:-2]", "train[-10%:]+train[:1]", "train[33%:67%]", "train"])
def test_a_slice_of_files_is_that_of_datasets(tmp_path, split, token_cache):
    files = [write_rows(tmp_path / f"{n}.jsonl", [{"text": f"row {n} {m}"} for m in range(7)]) for n in range(3)]
    assert examples(*files, split=split) == list(load_dataset("json", data_files=files, split=split)["text"])


def test_a_saved_dataset_has_its_own_splits(tmp_path):
    DatasetDict(train=Dataset.from_list(CLEAN[:1]), test=Dataset.from_list(CLEAN[1:])).save_to_disk(tmp_path)
    assert examples(tmp_path) + examples(tmp_path, role="test") == CLEAN


def test_a_dataset_card_names_the_files(tmp_path):
    """As on the Hub."""
    (tmp_path / "README.md").write_text(
        "---\nconfigs:\n- config_name: zips\n  data_files:\n  - split: extra\n    path: b.csv\n---\n"
    )
    (tmp_path / "a.csv").write_text("text\nother\n")
    (tmp_path / "b.csv").write_text(CSV)
    assert examples(tmp_path, subset="zips", split="extra") == CLEAN


def test_one_column_keeps_its_commas(tmp_path):
    assert read(tmp_path, "a.csv", "Text\none, two; three\n2024-01-02\n") == ["one, two; three", "2024-01-02"]


@pytest.mark.parametrize("texts", [['Say "hello"', '5" wide'], ["Hello, you", 'a "b"\tc\nd']])
def test_a_tsv_keeps_its_quotes_whoever_wrote_it(tmp_path, texts):
    rows, quoted = [["id", "text"], *enumerate(texts)], io.StringIO()
    csv.writer(quoted, delimiter="\t").writerows(rows)
    plain = [] if "\t" in texts[1] else ["".join(f"{key}\t{text}\n" for key, text in rows)]
    for table in (quoted.getvalue(), *plain):
        assert read(tmp_path, "a.tsv", table) == texts


def test_a_table_of_conversations_and_a_named_column(tmp_path):
    row = {"prompt": [user("a")], "completion": [assistant("b")]}
    table, header = io.StringIO(), [*row, "tools", "body"]
    csv.writer(table).writerows([header, [*map(json.dumps, row.values()), "", "c"], header])
    assert read(tmp_path, "a.csv", table.getvalue()) == [row]
    assert read(tmp_path, "a.csv", table.getvalue(), columns=Columns("Body")) == ["c"]


def test_a_table_of_other_json_is_text(tmp_path):
    for row in (
        {"prompt": '{"from": "Ann"}', "completion": '{"from": "Bo"}'},
        {"prompt": json.dumps([user("a")]), "completion": "safe"},
    ):
        assert read(tmp_path, "a.csv", table_of(**row)) == [row]


@pytest.mark.parametrize(("key", "on", "off"), [("masked", False, True), ("loss_weight", 1.0, 0.0)])
def test_other_spellings_of_a_turn_that_is_only_context(key, on, off):
    row = {"messages": [user("a"), assistant("b", **{key: off}), user("c"), assistant("d", **{key: on})]}
    assert learned(encoder(chat_tokenizer(template("qwen2"))), row) == ["d<|im_end|>\n"]


def test_a_column_may_repeat_the_example_or_be_ignored(tmp_path):
    row = {"messages": [{"Role": "User", "content": 42}, assistant("b")], "prompt": "42", "id": 7}
    chat = [user("42"), assistant("b")]
    assert read(tmp_path, "a.jsonl", json.dumps(row)) == [chat]
    assert read(tmp_path, "a.jsonl", json.dumps(row | {"context": "c"}), columns=Columns(ignored=("Context",))) == [
        chat
    ]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV + "a,b,c\n", "line 5: there are more cells"),
        ("a.csv", CSV + "a,\n", "line 5: expected text in `completion`"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 5: unexpected end"),
        ("a.csv", "question,answer\na,b\n", "none of the first 20 lines is a header"),
        ("a.csv", "text,Text\na,b\n", "two columns are named text"),
        ("a.csv", CSV.encode("latin-1"), "line 3: this is not utf-8"),
        ("a.jsonl", JSONL + "{oops\n", "line 3: this is not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "a", "completion": null}', "line 3: expected one of"),
        ("a.jsonl", JSONL + '{"text": "a", "system": "b"}', "line 3: the column `system` would change"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "label": false}', "line 1: the column `label` would change"),
        ("a.jsonl", '{"instruction": "a", "output": "b", "context": "c"}', "--ignore_columns context"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', "line 1: there is no assistant turn"),
        ("a.jsonl", '{"messages": [{"role": "gpt", "content": "a", "weight": 0.5}]}', "`weight` must be 0, 1"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "audio"}]}]}', "only text and images"),
        ("a.jsonl", '{"conversations": [{"from": "function_call", "value": "f(1"}]}', "line 1: this is not valid JSON"),
        ("a.jsonl", '{"text": ' + "[" * 100_000, "line 1: this is nested too deeply"),
        ("a.json", json.dumps(CLEAN)[:-1], "row 3: this is too long, or not valid JSON"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cannot be read"),
        ("a.parquet", "text", "cannot be read"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', "line 1: a message needs"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.csv", "question,answer,type\nWhere?,Paris,geo\nSay it,Hi,text\n", "none of the first 20 lines"),
        ("a.tsv", 'prompt\tcompletion\na\t"open\nb\tshut"\n', "line 2: its quotes may or may not be text"),
        ("a.tsv", 'prompt\tcompletion\na\t"Hello"\nb\tc\n', "line 2: its quotes may or may not be text"),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said\n', "line 2: its quotes may or may not be text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .* surrogates not allowed"),
        ("a.json", json.dumps({"data": CLEAN}, indent=1), "expected one of.* found data"),
        ("a.jsonl", "\n", "holds no examples"),
        ("a.jsonl", json.dumps({"messages": [user("a") | {"images": ["a.png"]}]}), "a turn's `images` is not read"),
        ("a.jsonl", json.dumps({"messages": [user("a")], "chat_template_kwargs": {"chat_template": "b"}}), "its own"),
        ("a.csv", table_of(str([user("a")]), str([assistant("b")])), "line 2: this is not valid JSON"),
        ("a.csv", table_of(json.dumps([user("a")]), json.dumps([assistant(None)])), "line 2: a message needs"),
        ("a.xlsx", "", "expected one of .jsonl"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_problem_is_named_with_its_row(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ValueError, match=message):
        prepare(Source([str(tmp_path / name)]), encoder(chat_tokenizer(template("qwen2"))), slice(None))
