import csv
import io
import json

import pytest
from datasets import Dataset

from hf_moe_shard.cli.data import read_examples

CLEAN = [{"prompt": "007", "completion": "NA"}, {"prompt": 'Say "é, ü";\nthen', "completion": "1.50"}]
CSV = 'prompt,completion\n007,NA\n"Say ""é, ü"";\nthen",1.50\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in CLEAN)


def read(tmp_path, name, text, **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return list(read_examples(str(tmp_path / name), **options).values())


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


def test_parquet_and_a_dataset_folder(tmp_path):
    Dataset.from_list(CLEAN).to_parquet(tmp_path / "train.parquet")
    assert list(read_examples(str(tmp_path / "train.parquet")).values()) == CLEAN
    assert list(read_examples(str(tmp_path)).values()) == CLEAN


def test_one_column_keeps_its_commas(tmp_path):
    assert read(tmp_path, "a.csv", "Text\none, two; three\n2024-01-02\n") == [
        {"text": "one, two; three"},
        {"text": "2024-01-02"},
    ]


@pytest.mark.parametrize("texts", [['Say "hello"', '5" wide'], ["Hello, you", 'a "b"\tc\nd']])
def test_a_tsv_keeps_its_quotes_whoever_wrote_it(tmp_path, texts):
    rows, quoted = [["id", "text"], *enumerate(texts)], io.StringIO()
    csv.writer(quoted, delimiter="\t").writerows(rows)
    plain = [] if "\t" in texts[1] else ["".join(f"{key}\t{text}\n" for key, text in rows)]
    for table in (quoted.getvalue(), *plain):
        assert read(tmp_path, "a.tsv", table) == [{"text": text} for text in texts]


def test_a_table_of_conversations_and_a_named_column(tmp_path, caplog):
    row = {"prompt": [{"role": "user", "content": "a"}], "completion": [{"role": "assistant", "content": "b"}]}
    table, header = io.StringIO(), [*row, "tools", "body"]
    csv.writer(table).writerows([header, [*map(json.dumps, row.values()), "", "c"], header])
    assert read(tmp_path, "a.csv", table.getvalue()) == [row | {"tools": None, "chat_template_kwargs": None}]
    assert "line 3: left out, as it repeats the header" in caplog.text
    assert read(tmp_path, "a.csv", table.getvalue(), text_field="Body") == [{"text": "c"}]


def test_conversations(tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"arguments": {"n": 2}}}]}
    rows = [{"messages": [{"Role": "User", "content": 42}, call]}, {"messages": [{"role": "user", "content": "x"}]}]
    first, second = read(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows)))
    assert first["messages"] == [{"role": "user", "content": "42"}, call | {"content": ""}]
    assert second["messages"] == rows[1]["messages"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CSV + "a,b,c\n", "line 5: there are more cells"),
        ("a.csv", CSV + "a,\n", "line 5, completion: expected text"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 5: unexpected end"),
        ("a.csv", "question,answer\na,b\n", "none of the first 20 lines is a header"),
        ("a.csv", "text,Text\na,b\n", "two columns are named text"),
        ("a.csv", CSV.encode("latin-1"), "line 3: this is not UTF-8"),
        ("a.jsonl", JSONL + "{oops\n", "line 3: this is not valid JSON"),
        ("a.jsonl", JSONL + '{"prompt": "a", "completion": null}', "line 3: expected the columns"),
        ("a.jsonl", JSONL + '{"text": "a"}', "line 3: .* cannot be mixed"),
        ("a.jsonl", '{"messages": [{"role": "bot", "content": "a"}]}', "line 1, messages: a message needs"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.csv", "question,answer,type\nWhere?,Paris,geo\nSay it,Hi,text\n", "none of the first 20 lines"),
        ("a.tsv", 'prompt\tcompletion\na\t"open\nb\tshut"\n', "line 2: its quotes may or may not be text"),
        ("a.tsv", 'prompt\tcompletion\na\t"Hello"\nb\tc\n', "line 2: its quotes may or may not be text"),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said\n', "line 2: its quotes may or may not be text"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: this cannot be written as UTF-8"),
        ("a.json", json.dumps({"data": CLEAN}, indent=1), "expected the columns .* found data"),
        ("a.jsonl", "\n", "holds no examples"),
        ("a.xlsx", "", "expected a .jsonl"),
    ],
)
def test_a_problem_is_named_with_its_row(tmp_path, name, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, name, text)
