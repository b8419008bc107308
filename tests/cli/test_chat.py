import io
from types import SimpleNamespace

import pytest

from hf_moe_shard.cli import chat, main
from hf_moe_shard.decoding import Reply
from tests.data.chats import assistant, chat_tokenizer, template, user

FINAL = "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "written", "answer"),
    [
        ("gptoss", f"<|channel|>analysis<|message|>hm<|end|><|start|>assistant{FINAL}yes", "yes"),
        ("gptoss", f"{FINAL}yes", "yes"),
        ("gptoss", "<|channel|>analysis<|message|>cut sh", ""),
        ("qwen3", "<think>\nhm\n</think>\n\nyes", "yes"),
        ("qwen3", "<b>yes", "<b>yes"),
        ("qwen3_5_think", "hm\n</think>\n\nyes", "yes"),
        ("glm4moe", "\n<think>hm</think>\nyes", "yes"),
        ("gemma4_v5", "<|channel>thought\nhm\n<channel|>yes", "yes"),
        ("gemma4_v10", "yes", "yes"),
        ("llama3", "yes", "yes"),
    ],
)
def test_only_the_answer_is_printed_and_remembered(name, written, answer, checkpoint, monkeypatch, capsys):
    tokenizer, prompts, model = chat_tokenizer(template(name)), [], checkpoint()
    capsys.readouterr()

    def generate(ids, limit, on_token, **sampling):
        prompts.append(ids)
        for token in tokenizer.encode(written):
            on_token(token, tokenizer.decode(token))
        return Reply([], written, 0, "stop_token", len(ids), 1, 1)

    monkeypatch.setattr(chat, "load_tokenizer", lambda _: tokenizer)
    monkeypatch.setattr(chat, "Session", lambda *_: SimpleNamespace(generate=generate, context_length=4096))
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\nagain\n"))
    main(["chat", model])
    assert capsys.readouterr().out == f"{answer}\n" * 2
    history = [user("hi"), assistant(answer), user("again")]
    assert prompts[1] == tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
