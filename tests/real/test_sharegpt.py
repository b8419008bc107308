import io
import json
import random
import re

import pytest

from examples.demo import REPO
from hf_moe_shard.cli import main

pytestmark = pytest.mark.real
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Egypt": "Cairo", "Peru": "Lima", "Norway": "Oslo", "Kenya": "Nairobi"}
CAPITALS |= {"Spain": "Madrid", "Cuba": "Havana", "Greece": "Athens", "Poland": "Warsaw", "Austria": "Vienna"}
SYSTEM = "Help."


def test_a_style_is_learned_from_sharegpt_and_chat_stops(tmp_path, monkeypatch, capsys):
    chance, chats = random.Random(0), []
    for _ in range(90):
        turns = []
        for number, country in enumerate(chance.sample(list(CAPITALS), 2)):
            turns += [{"from": "human", "value": f"And {country}?" if number else f"What is the capital of {country}?"}]
            turns += [{"from": "gpt", "value": f"Ahoy! It be {CAPITALS[country]}, matey."}]
        chats.append({"system": SYSTEM, "conversations": turns})
    (tmp_path / "chats.json").write_text(json.dumps(chats, indent=2))
    adapter, packed = str(tmp_path / "adapter"), ["--expert_format", "nf4"]
    flags = ["--per_device_train_batch_size", "4", "--num_train_epochs", "1", "--learning_rate", "5e-4"]
    flags += ["--gradient_checkpointing", "false", "--save_strategy", "no"]
    main(["train", "--model", REPO, "--data", str(tmp_path / "chats.json"), "--output", adapter, *packed, *flags])

    trained = capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("What is the capital of Italy?\nAnd Germany?\nAnd Portugal?\n"))
    main(["chat", REPO, "--adapter", adapter, "--system", SYSTEM, "--max_new_tokens", "40", *packed])
    said = capsys.readouterr()
    print(*trained, *said, sep="\n")
    assert said.out.splitlines() == [f"Ahoy! It be {city}, matey." for city in ("Rome", "Berlin", "Lisbon")]
    assert not re.search("cut at|cut by", said.err)
