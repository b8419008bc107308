from contextlib import ExitStack
from operator import attrgetter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import PrefixTuningConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import DynamicCache, PreTrainedTokenizerFast
from transformers.generation import logits_process

from hf_moe_shard import Candidates, Session, load_adapter
from hf_moe_shard.cli import main
from hf_moe_shard.decoding.compiled import CompiledForward
from hf_moe_shard.decoding.sampling import Sampler
from hf_moe_shard.decoding.text import TextStream
from tests.families import EXPERTS, FAMILIES, VOCABULARY, adapt, load, load_stock, randomize, tiny_tokenizer
from tests.gguf_files import wide, write_gguf
from tests.packers import quantize_checkpoint

# Heads of 32 suit every vector width.
SHAPE = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.06}
FREE = {"stop_token_ids": []}


def tokens(count, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, count).tolist()


@torch.no_grad()
def log_probs(model, ids):
    return model.eval()(torch.tensor([ids])).logits[0].float().log_softmax(-1)


def without_near_ties(model, ids):
    """Redraw each token at which a router's choice is so close that rounding could change it."""
    routers = [module for module in model.modules() if hasattr(module, "top_k") and hasattr(module, "weight")]
    routers = [router for router in routers if not hasattr(router, "base_layer")]
    for seed in range(1, 100):
        gaps = []

        def note(router, _, outputs, gaps=gaps):
            (logits,) = (out for out in outputs if out.shape[-1] == EXPERTS)
            gaps.append(-logits.topk(router.top_k + 1).values[:, -2:].diff()[:, 0] / logits.std())

        with ExitStack() as hooks:
            for router in routers:
                hooks.enter_context(router.register_forward_hook(note))
            log_probs(model, ids)
        if not (tied := torch.stack(gaps).amin(0).numpy() < 5e-3).any():
            return ids
        ids = np.where(tied, tokens(len(ids), seed), ids).tolist()
    pytest.fail("Near ties remain")


def assert_follows_the_forward(model, length=230):
    """Every token, of a batch and then of single tokens on that batch's cache. An fp32 model's products stay fp32."""
    ids = without_near_ties(model, tokens(length + 30))
    expected, session = log_probs(model, ids), Session(model, compiled=True)
    scores = expected[range(length - 1), ids[1:length]].tolist()
    assert session.score(ids[:length]) == pytest.approx(scores, abs=1e-4)
    for position in range(length - 1, len(ids)):
        logits = session._forward.advance([ids[position]], position, 1)[0]
        torch.testing.assert_close(logits.log_softmax(-1), expected[position], rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_compiled_step_with_an_adapter(checkpoint, family):
    extra = {
        "olmoe": {"clip_qkv": 1.0},
        "granitemoe": {"residual_multiplier": 0.5, "embedding_multiplier": 3.0, "attention_multiplier": 0.1},
    }
    path = checkpoint(
        family, **SHAPE, **extra.get(family, {}), **({"attention_bias": True} if family == "qwen3_moe" else {})
    )
    lora = {"target_router": True, "target_modules": ["q_proj", "v_proj", "o_proj", "lm_head"], "expert_r": 16}
    assert_follows_the_forward(adapt(load(path, expert_format="nf4", dense_format="nf4"), **lora))


def test_the_compiled_step_on_float_awq_and_gguf_weights(checkpoint, tmp_path):
    assert_follows_the_forward(load(checkpoint(**SHAPE, num_key_value_heads=4)), length=3)
    assert_follows_the_forward(load(quantize_checkpoint(checkpoint(**SHAPE), tmp_path, "awq")[0]))
    write_gguf(checkpoint(**wide("qwen3_moe"), num_key_value_heads=1), tmp_path / "gguf")
    assert_follows_the_forward(load(tmp_path / "gguf", gguf_file="model.gguf"))


@pytest.fixture(params=[True, False], ids=["compiled", "transformers"])
def session(request, checkpoint):
    return Session(adapt(load(checkpoint(**SHAPE), expert_format="nf4")), tiny_tokenizer(), 600, request.param)


def test_greedy_tokens_are_generates(session):
    expected = session.model.generate(torch.tensor([tokens(9)]), max_new_tokens=12, do_sample=False, eos_token_id=None)
    reply = session.generate(tokens(9), 12, **FREE)
    assert (reply.token_ids, reply.stop_reason, reply.reused) == (expected[0, 9:].tolist(), "length", 0)
    assert reply.decode_tokens_per_second > 0


def test_a_shared_prefix_is_reused_and_changes_nothing(session):
    first = session.generate(tokens(20), 5, **FREE).token_ids
    prompts = {24: tokens(20) + first + tokens(280, 1), 12: tokens(12) + tokens(4, 2), 11: tokens(12)}
    replies = [session.generate(prompt, 6, **FREE) for prompt in prompts.values()]
    for (reused, prompt), reply in zip(prompts.items(), replies, strict=True):
        session.reset()
        assert (reply.reused, reply.token_ids) == (reused, session.generate(prompt, 6, **FREE).token_ids)


def test_the_cache_starts_empty_doubles_and_stops_at_the_context(session):
    def capacity():
        forward = session._forward
        return forward.capacity if session.forward == "compiled" else forward.cache.layers[0].room[0].shape[-2]

    assert session._forward.cache is None
    sizes = []
    reply = session.generate(tokens(250), 999, on_token=lambda *_: sizes.append(capacity()), **FREE)
    first, second, last = sorted(set(sizes))
    assert second == 2 * first and last == 600
    assert (reply.stop_reason, len(reply.token_ids)) == ("context", 350)


def test_a_change_of_adapter_empties_the_cache(session):
    adapted = session.generate(tokens(9), 8, **FREE).token_ids
    with session.model.disable_adapter():
        plain = session.generate(tokens(9), 8, **FREE)
    assert plain.reused == 0 and plain.token_ids != adapted
    session.generate(tokens(9), 8, **FREE)
    for name, parameter in session.model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    assert session.generate(tokens(9), 8, **FREE).token_ids == plain.token_ids


def test_stopping_streaming_and_cancelling(session):
    whole = session.generate(tokens(9), 12, temperature=1.0, seed=1, **FREE)
    again = {"prompt_ids": tokens(9), "max_new_tokens": 12, "temperature": 1.0, "seed": 1}
    by_token = session.generate(**again, stop_token_ids=[whole.token_ids[4]])
    assert (by_token.token_ids, by_token.text, by_token.stop_reason) == (
        whole.token_ids[:5],
        whole.text[:4],
        "stop_token",
    )
    pieces = []
    by_string = session.generate(
        **again, **FREE, stop_strings=whole.text[3:6], on_token=lambda _, text: pieces.append(text)
    )
    assert (by_string.text, "".join(pieces), by_string.stop_reason) == (whole.text[:3], whole.text[:3], "stop_string")
    cancelled = session.generate(**again, **FREE, on_token=lambda *_: session.cancel())
    assert (cancelled.token_ids, cancelled.stop_reason) == (whole.token_ids[:1], "cancelled")
    assert session.generate(**again, **FREE).token_ids == whole.token_ids


def test_after_a_failure_in_a_later_layer_the_next_call_is_right(checkpoint):
    session = Session(load(checkpoint()), compiled=False)
    expected = session.generate(tokens(12), 4, **FREE).token_ids
    session.generate(tokens(6), 1, **FREE)

    def interrupt(*_):
        raise KeyboardInterrupt

    with session.model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        session.generate(tokens(12), 4, **FREE)
    assert session.generate(tokens(12), 4, **FREE).token_ids == expected


def test_another_family_runs_with_a_notice(checkpoint):
    session = Session(load(checkpoint("gpt_oss"), expert_format="nf4"))
    assert session.forward == "transformers" and "gpt_oss" in session.notices[0]
    expected = session.generate(tokens(20), 5, **FREE).token_ids
    assert session.generate(tokens(20), 5, **FREE).token_ids == expected
    assert session.score(tokens(20)) == pytest.approx(
        log_probs(session.model, tokens(20))[range(19), tokens(20)[1:]].tolist(), abs=1e-4
    )


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([5] * 600, {}, "600 tokens"),
        ([VOCABULARY], {}, "below 131"),
        ("hi", {}, "token ids"),
        ([5], {"top_p": 0}, "top_p"),
    ],
)
def test_bad_input(session, prompt, options, message):
    with pytest.raises(ValueError, match=message):
        session.generate(prompt, **options)


@given(
    temperature=st.floats(0.2, 3),
    top_k=st.sampled_from([0, 1, 40, 5000]),
    top_p=st.sampled_from([0.3, 0.95, 1.0]),
    min_p=st.sampled_from([0.0, 0.1]),
    penalty=st.sampled_from([1.0, 1.7]),
)
def test_sampling_filters_as_transformers_does(temperature, top_k, top_p, min_p, penalty):
    logits, history = 2 * torch.randn(1, 2000, dtype=torch.float64), torch.randint(2000, (1, 300))
    steps = [
        logits_process.RepetitionPenaltyLogitsProcessor(penalty),
        logits_process.TemperatureLogitsWarper(temperature),
    ]
    steps += [
        logits_process.TopKLogitsWarper(top_k or 2000),
        logits_process.TopPLogitsWarper(top_p),
        logits_process.MinPLogitsWarper(min_p),
    ]
    kept, chances = Sampler(temperature, top_k, top_p, min_p, penalty).candidates(
        logits[0].numpy(), history[0].tolist()
    )
    expected = logits_process.LogitsProcessorList(steps)(history, logits.clone()).softmax(-1)[0]
    torch.testing.assert_close(
        torch.zeros_like(expected).index_put((torch.tensor(kept),), torch.tensor(chances)), expected
    )


@given(st.text("aé€😀 \n", min_size=1, max_size=20))
def test_streamed_text_never_splits_a_character(text):
    backend = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    stream = TextStream(tokenizer, ["a a b"])
    pieces = [*map(stream.add, tokenizer.encode(text)), stream.finish()]
    assert "".join(pieces) == text


def test_chat(checkpoint, tmp_path, capsys, monkeypatch):
    model = adapt(load(checkpoint(**SHAPE)))
    model.save_pretrained(tmp_path)
    command = ["chat", checkpoint(**SHAPE), "--adapter", str(tmp_path), "--max_new_tokens", "6"]
    main([*command, "--prompt", "hi"])
    tokenizer = tiny_tokenizer()
    assert capsys.readouterr().out == Session(model, tokenizer).generate(tokenizer.encode("u:hi</s>a:"), 6).text + "\n"

    lines = iter(["hi", KeyboardInterrupt, "more", "/reset", "hi", EOFError])

    def typed(_):
        if isinstance(line := next(lines), str):
            return line
        raise line

    monkeypatch.setattr("builtins.input", typed)
    main(command)
    figures = [line.split(", ")[:2] for line in capsys.readouterr().err.splitlines() if line.startswith("[prompt")]
    assert [reused for _, reused in figures] == ["0 reused", "12 reused", "6 reused"]


def test_generate_takes_the_compiled_step_only_where_nothing_is_lost(checkpoint, monkeypatch):
    # With all experts chosen, rounding cannot change the routing.
    model = adapt(load(checkpoint(**SHAPE, num_experts_per_tok=EXPERTS), torch.bfloat16, expert_format="nf4")).eval()
    calls, advance = [], CompiledForward.advance
    monkeypatch.setattr(CompiledForward, "advance", lambda *arguments: calls.append(1) or advance(*arguments))
    prompt, options = torch.tensor([tokens(9)]), {"max_new_tokens": 40, "min_new_tokens": 40}
    for use_cache in (True, False):
        ids = model.generate(prompt, use_cache=use_cache, **options)[0].tolist()
        expected = log_probs(model, ids)[8:-1].index_fill(1, torch.tensor(2), -torch.inf)
        assert (expected.amax(-1) - expected[range(40), ids[9:]]).max() < 0.05
    assert len(calls) == 80

    model.generate(prompt, attention_mask=(torch.arange(9)[None] > 1).long(), **options)
    model.generate(prompt, return_dict_in_generate=True, **options)
    model.generate(prompt, cache=DynamicCache(config=model.config), **options)
    with model.get_base_model().model.layers[0].register_forward_hook(lambda *_: None):
        model.generate(prompt, **options)
    assert len(calls) == 80


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_step_is_as_accurate_as_stock_bf16_on_a_rescaled_model(checkpoint, dtype):
    """An outlier channel, and values beyond fp16's range where the dtype has room, leave the function as it was."""
    path = checkpoint("mixtral", **SHAPE | {"hidden_size": 320}, num_experts_per_tok=EXPERTS)
    model, ids = load(path, dtype), tokens(40)
    outlier, values = (2**7, 1) if dtype == torch.float16 else (2**13, 2**20)
    for name, weight in model.named_parameters():
        if "layernorm" in name:
            weight.data[7] *= outlier
        elif any(part in name for part in ("q_proj", "k_proj", "v_proj", "gate")):
            weight.data[..., 7] /= outlier
        weight.data *= values if "v_proj" in name else 1 / values if "o_proj" in name else 1
    exact, stock = (log_probs(load_stock(path, dtype=kind), ids) for kind in (torch.float32, torch.bfloat16))
    forward = Session(model, compiled=True)._forward
    parts = [forward.advance(ids[:30], 0, 30), *(forward.advance([ids[at]], at, 1) for at in range(30, 40))]
    assert (torch.cat(parts).log_softmax(-1) - exact).norm(dim=1).max() < (stock - exact).norm(dim=1).max()


def test_settings_that_a_family_ignores_and_a_routers_own(checkpoint):
    model = load(checkpoint("mixtral", **SHAPE, norm_topk_prob=False, clip_qkv=0.1, logits_scaling=3.0))
    for layer in model.model.layers:
        layer.mlp.gate.top_k = 3
    assert_follows_the_forward(model, length=20)


def test_a_hook_or_another_norm_is_not_skipped(checkpoint):
    session = Session(model := load(checkpoint(**SHAPE)))
    with model.model.layers[0].register_forward_hook(lambda _, __, out: 2 * out):
        expected = log_probs(model, tokens(9))[range(8), tokens(9)[1:]].tolist()
        assert session.score(tokens(9)) == pytest.approx(expected, abs=1e-4)
    model.model.norm = torch.nn.LayerNorm(SHAPE["hidden_size"])
    session.score(tokens(9))
    assert session.forward == "transformers" and len(session.notices) == 2


def test_an_adapter_swapped_under_inference_mode_empties_the_cache(checkpoint, tmp_path):
    for name in "ab":
        adapt(load(checkpoint(**SHAPE))).save_pretrained(tmp_path / name)
    with torch.inference_mode():
        session = Session(load_adapter(load(checkpoint(**SHAPE)), tmp_path / "a"))
        session.generate(tokens(9), 2)
        load_adapter(session.model, tmp_path / "b")
        assert session.generate(tokens(9), 2).reused == 0


def test_a_learned_prefix_is_applied_or_refused(checkpoint):
    prefix = PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model = get_peft_model(load(checkpoint(**SHAPE), torch.bfloat16), prefix).eval()
    short, long = (model.generate(input_ids=torch.tensor([tokens(9)]), max_new_tokens=n) for n in (8, 40))
    assert torch.equal(short, long[:, : short.shape[1]])
    for kind in (Session, Candidates):
        with pytest.raises(ValueError, match="PREFIX_TUNING"):
            kind(model)


def test_an_activated_lora_acts_from_its_last_invocation(checkpoint):
    model = adapt(
        load(checkpoint(**SHAPE)), target_parameters=[], task_type="CAUSAL_LM", alora_invocation_tokens=[1, 2]
    )
    session, first = Session(model), [*tokens(6), 1, 2, *tokens(3, 1)]
    # The second prompt moves the invocation, which spoils what is cached from the first one on.
    for prompt, reused in ((first, 0), ([*first, 1, 2, 9], 6), ([*first, 1, 2, 9, 8], 14), (first[:7], 6)):
        reply = session.generate(prompt, 1, **FREE)
        assert (reply.reused, reply.token_ids[0]) == (reused, log_probs(model, prompt)[-1].argmax())
    expected = model.generate(input_ids=torch.tensor([first]), max_new_tokens=9, eos_token_id=None)[0, -9:]
    assert session.generate(first, 9, **FREE).token_ids == expected.tolist()
    assert session.score(first) == pytest.approx(log_probs(model, first)[range(10), first[1:]].tolist(), abs=1e-4)
    with pytest.raises(ValueError, match="aLoRA"):
        Candidates(model)


def test_candidates_follow_a_change_of_adapter_or_weights(checkpoint):
    model, ids = adapt(load(checkpoint())), tokens(9)
    candidates = Candidates(model)

    def assert_next_is_right(length):
        top = candidates.advance(torch.tensor([ids[length - 1 : length]]), 3)
        torch.testing.assert_close(top.log_probs[0], log_probs(model, ids[:length])[-1].topk(3).values)

    candidates.advance(torch.tensor([ids[:6]]), 3)
    with model.disable_adapter():
        assert_next_is_right(7)
    assert_next_is_right(8)
    randomize(model)
    assert_next_is_right(9)


def test_candidates_keep_their_own_copy_of_the_tokens(checkpoint):
    model, ids = adapt(load(checkpoint())), tokens(2)
    candidates, buffer = Candidates(model), torch.tensor([ids[:1]])
    candidates.advance(buffer, 3)
    randomize(model)
    top = candidates.advance(buffer.fill_(ids[1]), 3)
    torch.testing.assert_close(top.log_probs[0], log_probs(model, ids)[-1].topk(3).values)


def test_a_stray_byte_does_not_end_the_stream():
    words = {"▁a": 0, "▁b": 1, "▁": 2, "a": 3} | {f"<0x{byte:02X}>": byte for byte in range(128, 256)}
    backend = Tokenizer(models.BPE(words, [("▁", "a")], byte_fallback=True))
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    stream = TextStream(PreTrainedTokenizerFast(tokenizer_object=backend), [])
    pieces = [*map(stream.add, [1, *"é".encode(), 0xE2, 1, 0xE2]), stream.finish()]
    assert pieces == [" b", "", "é", "", "\ufffd b", "", "\ufffd"]


@pytest.mark.parametrize(
    ("path", "name", "value", "need"),
    [
        ("mlp.gate", "top_k", 7, "between 1 and 6 experts"),
        ("mlp.gate", "top_k", 0, "between 1 and 6 experts"),
        ("config", "num_key_value_heads", 3, "key heads that divide"),
        ("config", "num_attention_heads", 8, "the config's shape"),
        ("config", "vocab_size", 999, "the config's shape"),
        ("input_layernorm", "weight", torch.nn.Parameter(torch.ones(32)), "own norms"),
        ("self_attn", "k_proj", torch.nn.Identity(), "plain projections"),
        ("mlp", "experts", torch.nn.Identity(), "SwiGLU experts"),
    ],
)
def test_the_step_refuses_what_it_does_not_list(checkpoint, path, name, value, need):
    model = load(checkpoint(**SHAPE))
    for layer in model.model.layers:
        setattr(model.config if path == "config" else attrgetter(path)(layer), name, value)
    with pytest.raises(ValueError, match=need):
        Session(model, compiled=True)
