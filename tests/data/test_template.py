import random
from datetime import date

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.data.chats import (
    RESULT,
    TEMPLATES,
    assistant,
    calls,
    chat_tokenizer,
    encode,
    encoder,
    learned,
    template,
    user,
)

CHAT = [user("hi"), assistant("yo"), user("more"), assistant("no")]
TWINS = sorted(path.name.removesuffix("_training.jinja") for path in TEMPLATES.glob("*_training.jinja"))
UNLIKE_TWIN = {
    # The twin writes an empty thought into earlier turns, and the model's template does not.
    "qwen3 qwen3_v2 qwen3_instruct_2507_v2": "yo<|im_end|>\n<think>\n\n</think>\n\nno<|im_end|>\n",
    "qwen3_5_think qwen3_6 qwen3_thinking_2507": "yo<|im_end|>\n\n</think>\n\nno<|im_end|>\n",
    # Here the loss starts just where the generation prompt ends, and the twin's a little before or after.
    "qwen3_8": "\n</think>\n\nyo<|im_end|>\n\n</think>\n\nno<|im_end|>\n",
    "nemotron_3_5_lightning nemotron_3_nano nemotron_3_super nemotron_3_ultra": (
        "</think>yo<|im_end|>\n</think>no<|im_end|>\n"
    ),
    "deepseekv4_1_flash deepseekv4_1_flash_1017": "</think>yo<｜end▁of▁sentence｜></think>no<｜end▁of▁sentence｜>",
    # Every reply learns the token that ends the last, and not the one that stands for it in the history.
    "gptoss": "<|channel|>final<|message|>yo<|return|><|channel|>final<|message|>no<|return|>",
    "olmo3_instruct olmo3_instruct_v2 olmo3_instruct_v3 olmo3_think olmo3_think_v2 olmo3_think_v3": "yo</s>no</s>",
    "phi3 phi3_5": "yo<|end|>\n</s>no<|end|>\n</s>",
    "phi4_mini phi4_mini_reasoning": "yo<|end|></s>no<|end|></s>",
    # Whitespace after the end token is learned, as in most twins.
    "llava_next": " yo</s>  no</s> ",
    "tinyllama": "yo</s>\nno</s>\n",
}


def using(name, **options):
    return encoder(chat_tokenizer(template(name)), **options)


@pytest.mark.parametrize("name", TWINS)
def test_the_trained_text_is_what_trl_marks_by_hand(name):
    ours = using(name)
    expected = next((text for names, text in UNLIKE_TWIN.items() if name in names.split()), None)
    if expected is None:
        parts = name.startswith(("idefics", "smolvlm"))
        chat = [turn | {"content": [{"type": "text", "text": turn["content"]}]} if parts else turn for turn in CHAT]
        marked = ours.tokenizer.apply_chat_template(
            chat, chat_template=template(f"{name}_training"), return_assistant_tokens_mask=True
        )
        pairs = zip(marked["input_ids"], marked["assistant_masks"], strict=True)
        expected = ours.tokenizer.decode([token for token, trained in pairs if trained])
    assert "".join(learned(ours, {"messages": CHAT})) == expected


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "gemma4_v10", "llama3_1", "mistral_nemo"])
def test_the_model_reads_the_stock_text_and_learns_only_replies(name):
    """With words that look like the template's own, and any number of turns."""
    ours, chance = using(name), random.Random(name)
    for _ in range(8):
        words = ["assistant", "user\n", "\n\n", " ", '"', "{{ x }}", "model"]
        texts = [f"#{n}#{''.join(chance.choices(words, k=3))}#{n}#" for n in range(2 * chance.randint(1, 12))]
        chat = [(assistant if n % 2 else user)(text) for n, text in enumerate(texts)]
        (tokens,), replies = encode(ours, {"messages": chat}), learned(ours, {"messages": chat})
        stock = ours.tokenizer.apply_chat_template(chat)["input_ids"]
        assert tokens.input_ids[: len(stock)].tolist() == stock and len(tokens.input_ids) <= len(stock) + 1
        assert all(text in reply and reply.count("#") == 4 for text, reply in zip(texts[1::2], replies, strict=True))


@pytest.mark.parametrize("name", [name for name in TWINS if name.startswith("glm")])
def test_glm_learns_to_stop(name):
    ours = using(name)
    chat = [user("hi"), assistant("", tool_calls=calls({"level": 3})), RESULT, assistant("yo"), *CHAT[2:]]
    ends = [reply[reply.rindex("<|") :] for reply in learned(ours, {"messages": chat})]
    assert ends == ["<|observation|>", "<|user|>", "<|user|>"]
    assert ours.tokenizer.convert_ids_to_tokens(ours.template.stop_token_ids) == ["<|user|>", "<|observation|>"]


def test_reasoning_that_the_history_drops_is_learned_in_a_sequence_of_its_own():
    ours = using("qwen3")
    chat = [user("hi"), assistant("<think>a</think>yo"), user("more"), assistant("no", reasoning_content="b")]
    replies = [f"<think>\n{thought}\n</think>\n\n{text}<|im_end|>\n" for thought, text in (("a", "yo"), ("b", "no"))]
    assert learned(ours, {"messages": chat}) == replies
    for tokens, count in zip(encode(ours, {"messages": chat}), (2, 4), strict=True):
        assert tokens.input_ids.tolist() == ours.tokenizer.apply_chat_template(chat[:count])["input_ids"]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("qwen2_5", '<tool_call>\n{"name": "dim", "arguments": {"z": 0.7, "a": 1e-12}}\n</tool_call><|im_end|>\n'),
        ("gptoss", ' to=functions.dim<|channel|>commentary json<|message|>{"z": 0.7, "a": 1e-12}<|call|>'),
        ("gemma4_v10", "<|tool_call>call:dim{a:1e-12,z:0.7}<tool_call|><|tool_response>"),
        (
            "deepseekv3_v5",
            '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>dim<｜tool▁sep｜>{"z": 0.7, "a": 1e-12}<｜tool▁call▁end｜>'
            "<｜tool▁calls▁end｜><｜end▁of▁sentence｜>",
        ),
    ],
)
def test_a_call_is_learned_and_its_result_is_not(name, call):
    for arguments in ({"z": 0.7, "a": 1e-12}, '{"z":0.7,"a":1e-12}'):
        chat = [user("hi"), assistant(None, tool_calls=calls(arguments)), RESULT, assistant("done")]
        first, second = learned(using(name), {"messages": chat})
        assert first == call and "done" in second and "ok" not in second


def test_gemma_puts_a_result_inside_the_turn_that_called():
    chat = [user("hi"), assistant("sure", tool_calls=calls({"a": 1})), RESULT, assistant("done")]
    replies = ["<|tool_call>call:dim{a:1}<tool_call|>sure<|tool_response>", "done<turn|>\n"]
    assert learned(using("gemma4_v10"), {"messages": chat}) == replies


@pytest.mark.parametrize("mark", [{"weight": 0}, {"weight": 0.0}, {"loss": False}, {"train": False}])
def test_a_marked_turn_is_only_context(mark):
    chat = [CHAT[0], CHAT[1] | mark, *CHAT[2:]]
    assert learned(using("qwen2_5"), {"messages": chat}) == ["no<|im_end|>\n"]
    with pytest.raises(ValueError, match="marked as context only"):
        learned(using("qwen2_5", assistant_only=False), {"messages": chat})


def test_a_prompt_is_context_and_an_empty_reply_is_a_reply():
    row = {"prompt": CHAT[:3], "completion": [assistant("")]}
    assert learned(using("qwen2_5"), row) == ["<|im_end|>\n"]
    assert learned(using("qwen2_5", completion_only=False), row) == ["yo<|im_end|>\n", "<|im_end|>\n"]


@pytest.mark.parametrize(
    ("name", "row", "lost"),
    [
        ("qwen2", {"messages": [user("hi"), assistant("", tool_calls=calls({}))]}, "a tool call"),
        ("gptoss", {"messages": [user("hi"), assistant("", tool_calls=calls({}) + calls({}, "b"))]}, "a tool call"),
        ("qwen3", {"messages": [{"role": "developer", "content": "x"}, *CHAT]}, "a `developer` turn"),
        ("mistral_7b_v0_3", {"messages": CHAT, "system": "Be brief."}, "a `system` turn"),
        ("qwen2", {"messages": CHAT, "tools": [{"name": "dim"}]}, "the `tools`"),
        ("deepseekv3", {"messages": [user("hi"), assistant("<think>a</think>yo")]}, "a reply's reasoning"),
    ],
)
@pytest.mark.parametrize("assistant_only", [None, False])
def test_what_a_template_leaves_out_is_refused(name, row, lost, assistant_only):
    with pytest.raises(ValueError, match=f"leaves out {lost}"):
        encode(using(name, assistant_only=assistant_only), row)


def test_a_template_with_no_end_token_learns_the_tokenizers():
    """With tokens that span the edges of a turn's text."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    learning = trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator(["user: hi\n\nassistant: yo\n\nuser: more\n\nassistant: no\n\n"], learning)
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    source += "{{ 'assistant:' if add_generation_prompt }}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, eos_token="</s>")
    assert learned(encoder(tokenizer), {"messages": CHAT}) == [" yo\n\n</s>", " no\n\n</s>"]


def test_the_date_is_the_one_given():
    ours = using("gptoss", day=date(2001, 2, 3))
    assert "Current date: 2001-02-03" in ours.tokenizer.decode(encode(ours, {"messages": CHAT})[0].input_ids)


def test_a_long_conversation_is_rendered_as_few_times_as_a_short_one(monkeypatch):
    ours, renders = using("qwen3"), []
    encode(ours, {"messages": CHAT})
    stock = ours.tokenizer.apply_chat_template
    monkeypatch.setattr(ours.tokenizer, "apply_chat_template", lambda *a, **k: renders.append(1) or stock(*a, **k))
    assert len(learned(ours, {"messages": CHAT * 100})) == 200 and len(renders) == 2


def test_a_template_that_refuses_short_conversations_still_gets_them_as_written():
    source = "{{ raise_exception('no system') if messages[0].role != 'system' }}" + template("qwen2_5")
    tokenizer, row = chat_tokenizer(source), {"messages": [{"role": "system", "content": "x"}, *CHAT]}
    whole = tokenizer.apply_chat_template(row["messages"], tokenize=False)
    assert learned(encoder(tokenizer, assistant_only=False), row) == [whole]
    with pytest.raises(ValueError, match="cannot be located"):
        learned(encoder(tokenizer), row)
