"""Files made by llama.cpp's own converter, against stock Transformers and against llama.cpp."""

import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGUFReader, GGUFValueType, GGUFWriter, dequantize
from peft import PeftModel

from hf_moe_shard import MoeShardConfig, Session, load_adapter, load_tokenizer
from hf_moe_shard.cli import main
from hf_moe_shard.models.checkpoints.gguf.parts import placements
from tests import llama_cpp
from tests.families import adapt, load, load_stock, logits_of
from tests.gguf_sources import SOURCES, VARIANTS, write_source
from tests.models.test_gguf import in_mapped_file, open_gguf
from tests.models.test_quantized_checkpoints import assert_trains_as_decoded, mxfp4_checkpoint, train_each
from tests.ranks import on_ranks
from tests.runs import Run, assert_same_run, train

CASES = SOURCES | VARIANTS
CONTEXT = 128
TEXT = "".join(f"Line {n}: the  {n * n}th abacus isn't naïve, {'ab' * (n % 4)}!\n" for n in range(12))
needs_llama_cpp = pytest.mark.skipif(not os.environ.get("LLAMA_CPP_BIN"), reason="LLAMA_CPP_BIN is not set")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """A folder for each case: a stock checkpoint, and the same values in `model.gguf` and perhaps `f32.gguf`."""
    root, jobs = tmp_path_factory.mktemp("converted"), []
    converter = llama_cpp.unpack(root)
    for name, source in CASES.items():
        folder = checkpoint = write_source(root / name, source)
        if "mxfp4" in name:
            checkpoint, decoded = mxfp4_checkpoint(folder, folder)
            shutil.copy(decoded / "model.safetensors", folder)
            load_tokenizer(folder).save_pretrained(checkpoint)
        with_floats = name == "gpt-oss" or (name in SOURCES and os.environ.get("LLAMA_CPP_BIN"))
        for file, kind in [("model", "q8_0"), ("f32", "f32")][: 2 if with_floats else 1]:
            arguments = [str(checkpoint), "--outtype", kind, "--outfile", str(folder / f"{file}.gguf"), *source.flags]
            jobs.append({"arguments": arguments, "pre": source.pre, "as_f16": source.as_f16})
    llama_cpp.convert(converter, jobs)
    return root


@pytest.mark.parametrize("name", CASES)
def test_values_logits_and_gradients_are_the_source_checkpoints(converted, tmp_path, name):
    model = load(converted / name, gguf_file="model.gguf")
    assert model.config.model_type == CASES[name].family
    assert_trains_as_decoded(model, converted / name, tmp_path)


def test_rearranged_matrices_stay_packed_unless_blocks_are_cut_or_mixed(converted):
    def floats(name):
        matrices = load(converted / name, gguf_file="model.gguf").model.layers[0].named_parameters()
        return [key for key, p in matrices if "proj" in key and p.is_floating_point()]

    assert floats("qwen3.5") == floats("qwen3-next") == floats("mixtral") == []
    assert floats("qwen3.5-heads-within-blocks") == ["linear_attn.out_proj.weight"]
    assert floats("qwen3-next-mixed-types") == ["linear_attn.in_proj_qkvz.weight"]


def test_an_older_deepseek_file_with_kv_b_whole(converted, tmp_path):
    keys = {f"attention.{side}_length{mla}": None if mla else 48 for side in ("key", "value") for mla in ("", "_mla")}
    stock = load_stock(converted / "deepseek-v2")
    whole = {
        f"blk.{i}.attn_kv_b.weight": x.self_attn.kv_b_proj.weight.detach() for i, x in enumerate(stock.model.layers)
    }
    split = [name.replace("kv_b", half) for name in whole for half in ("k_b", "v_b")]
    rewritten(converted / "deepseek-v2", tmp_path, keys | {"attention.head_count_kv": 4}, split, whole)
    torch.testing.assert_close(logits_of(load(tmp_path, gguf_file="model.gguf")), logits_of(stock), rtol=0, atol=1e-4)


def test_generation_stops_at_each_token_that_ends_a_turn(converted):
    config = MoeShardConfig.from_pretrained(converted / "glm4", gguf_file="model.gguf")
    ends = load_tokenizer(converted / "glm4", "model.gguf").convert_ids_to_tokens(config.eos_token_id)
    assert ends == ["</s>", "<|user|>", "<|observation|>"]


def test_gpt_oss_in_floats(converted):
    ours, stock = load(converted / "gpt-oss", gguf_file="f32.gguf"), load_stock(converted / "gpt-oss")
    torch.testing.assert_close(logits_of(ours), logits_of(stock), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [*SOURCES, "gpt-oss-mxfp4"])
def test_a_bf16_model_loads_as_one_with_its_experts_and_embedding_mapped(converted, name):
    model = open_gguf(converted / name)
    assert model.dtype == torch.bfloat16 and logits_of(model).isfinite().all()
    large = {k: p for k, p in model.named_parameters() if k.endswith(("up_proj", "down_proj", "embed_tokens.weight"))}
    assert {p.dtype for p in large.values()} == {torch.uint8}
    assert in_mapped_file(large, converted / name) == list(large)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "gpt-oss", "gemma4", "deepseek-v3", "mixtral"])
def test_the_description_run_forwards_gives_the_converters_tensors(converted, name):
    reader, stock = GGUFReader(converted / name / "model.gguf"), load_stock(converted / name)
    theirs = {t.name: torch.tensor(dequantize(t.data, t.tensor_type)).squeeze() for t in reader.tensors}
    weights = {k: v.mT if name == "gpt-oss" and v.dim() == 3 else v for k, v in stock.state_dict().items()}
    placed = placements(reader.fields["general.architecture"].contents(), stock.config, theirs)
    ours = {part.name: part.extract(weights[key]) for key, (_, parts) in placed.items() for part in parts}
    shared = {key for key in theirs if not key.startswith(("blk.2.", "rope_freqs"))}
    torch.testing.assert_close({key: ours[key] for key in shared}, {key: theirs[key] for key in shared})


@pytest.mark.parametrize("name", SOURCES)
def test_the_command_fine_tunes(converted, tmp_path, name):
    rows = [
        {"messages": [{"role": "user", "content": "x" * n}, {"role": "assistant", "content": "yes"}]} for n in (1, 2)
    ]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--data", tmp_path / "data.jsonl", "--output", tmp_path / "out", "--max_steps", 3, "--learning_rate", 3e-3]
    main(["train", "--model", *map(str, [converted / name / "model.gguf", *flags])])
    ids = load_tokenizer(converted / name, "model.gguf").apply_chat_template(rows[0]["messages"], return_tensors="pt")
    ids, stock = ids["input_ids"], load_stock(converted / name)
    reply = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - 4, -100)
    before = stock(ids, labels=reply).loss
    tuned = PeftModel.from_pretrained(stock, tmp_path / "out", strict_adapter_check="error")(ids, labels=reply)
    assert tuned.loss < before - 0.2
    ours = load_adapter(load(converted / name, gguf_file="model.gguf"), tmp_path / "out")
    torch.testing.assert_close(ours(ids).logits, tuned.logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4", "gpt-oss-mxfp4", "deepseek-v3"])
def test_a_session_follows_stock(converted, name):
    prompt = torch.arange(10, 22)[None]
    expected = load_stock(converted / name).generate(prompt, max_new_tokens=4, do_sample=False, eos_token_id=None)
    session = Session(load(converted / name, gguf_file="model.gguf"))
    assert session.generate(prompt[0].tolist(), 4, temperature=0.0).token_ids == expected[0, 12:].tolist()


def test_merging_into_experts_whose_rows_alternate(converted):
    model = adapt(load(converted / "gpt-oss-mxfp4", gguf_file="model.gguf"))
    expected = logits_of(model)
    torch.testing.assert_close(logits_of(model.merge_and_unload()), expected, rtol=0, atol=1e-4)


def test_two_ranks_train_as_one_process(converted, tmp_path):
    names, options = ("gpt-oss-mxfp4", "qwen3.5", "gemma4"), {"gguf_file": "model.gguf"}
    runs = [Run(converted / name, tmp_path / name, options, args={"max_steps": 1}) for name in names]
    spread = [replace(run, output=f"{run.output}-two", options=options | {"expert_parallel_size": 2}) for run in runs]
    for run, other, logs in zip(runs, spread, on_ranks(2, train_each, spread)[0], strict=True):
        assert_same_run(logs, other.output, train(run), run.output, tolerance=5e-5)


def rewritten(source, folder, keys, without=(), added=()):
    """A copy of a file with other values for some of its architecture's keys."""
    reader = GGUFReader(source / "model.gguf")
    writer = GGUFWriter(folder / "model.gguf", architecture := reader.fields["general.architecture"].contents())
    fields = {name: field.contents() for name, field in reader.fields.items() if name.startswith(architecture)}
    for name, value in (fields | {k if "prism" in k else f"{architecture}.{k}": v for k, v in keys.items()}).items():
        if value is not None:
            writer.add_key_value(name, value, GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in without:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name in added:
        writer.add_tensor(name, added[name].numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    return folder


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma4", "attention.shared_kv_layers", 1),
        ("gemma4", "embedding_length_per_layer_input", 16),
        ("gemma4", "attention.head_count_kv", [2]),
        ("gemma4", "rope.dimension_count_swa", 8),
        ("gemma4", "attention.sliding_window_pattern", 6),
        ("gemma4", "expert_count", None),
        ("qwen3", "attention.head_count_kv", [2, 1]),
        ("gpt-oss", "attention.sliding_window_pattern", 3),
        ("glm4", "rope.dimension_sections", [4, 2, 2, 0]),
        ("glm4", "expert_gating_func", 1),
        ("deepseek-v3", "attention.temperature_scale", 0.1),
        ("deepseek-v2", "expert_weights_norm", True),
        ("qwen3.5", "prism.hadamard.version", 1),
        ("qwen3.5", "expert_feed_forward_length", [32, 64, 32]),
        ("qwen3", "rope.scaling.type", "longrope"),
        ("qwen3", "rope.scaling.attn_factor", 2.0),
        ("qwen3", "attention.causal", False),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(converted, tmp_path, name, key, value):
    with pytest.raises(ValueError, match=key):
        MoeShardConfig.from_pretrained(rewritten(converted / name, tmp_path, {key: value}), gguf_file="model.gguf")


@pytest.mark.parametrize(
    ("name", "keys", "without", "message"),
    [
        ("deepseek-v3", {}, ["blk.0.attn_v_b.weight"], r"(?s)kv_b_proj.*attn_k_b"),
        ("qwen3.5", {"ssm.conv_kernel": 3}, [], "ssm_conv1d.weight is"),
        (
            "mixtral",
            {"attention.head_count": 2**15, "attention.key_length": 256, "rope.dimension_count": 256},
            [],
            "the limit for a side",
        ),
        ("gemma4", {}, ["rope_freqs.weight"], "rope_freqs.weight is missing"),
    ],
)
def test_a_missing_or_misshapen_part_is_named(converted, tmp_path, name, keys, without, message):
    with pytest.raises(ValueError, match=message):
        open_gguf(rewritten(converted / name, tmp_path, keys, without))


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gpt-oss-mxfp4", "rope.scaling.yarn_truncate"),
        ("qwen3.5", "attention.recurrent_layers"),
        ("glm4-lite", "expert_gating_func"),
    ],
)
def test_older_files_lack_keys(converted, tmp_path, name, key):
    ours = load(rewritten(converted / name, tmp_path, {key: None}), gguf_file="model.gguf")
    torch.testing.assert_close(logits_of(ours), logits_of(load_stock(converted / name)), rtol=0, atol=1e-4)


def llama_log_probabilities(file, folder):
    """Its tokens, and the log-probabilities after those in the second half of each chunk, in steps of 2.4e-4."""
    (folder / "text").write_text(TEXT)
    flags = ["-m", file, "-f", folder / "text", "-c", CONTEXT, "-b", CONTEXT, "--chunks", 2, "-t", 1, "--no-escape"]
    flags += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]
    llama_cpp.program("perplexity", *flags, "--kl-divergence-base", folder / "logits")
    data = np.fromfile(folder / "logits", "u1")
    vocabulary, ids = data[:20].view("i4")[3], data[20:][: 8 * CONTEXT].view("i4")
    rows = data[20 + ids.nbytes :].view("u2").reshape(2, -1, vocabulary + 4)
    scale, offset = np.split(rows[..., :4].copy().view("f4"), 2, axis=-1)
    return torch.tensor(ids).long().view(2, -1), torch.tensor(offset + scale * rows[..., 4:])


@needs_llama_cpp
@pytest.mark.parametrize("name", SOURCES)
@torch.no_grad()
def test_log_probabilities_are_llama_cpps(converted, tmp_path, monkeypatch, name):
    # llama.cpp looks Gemma 4's GELU up in a table of fp16 values, which alone moves these by 3e-3.
    gelu = torch.nn.functional.gelu
    monkeypatch.setattr(torch.nn.functional, "gelu", lambda x, **how: gelu(x.half().float(), **how).half().float())
    ids, theirs = llama_log_probabilities(converted / name / "f32.gguf", tmp_path)
    tokenizer = load_tokenizer(converted / name, "f32.gguf")
    assert tokenizer(TEXT).input_ids[: ids.numel()] == ids.flatten().tolist()
    if tokenizer.add_bos_token:
        ids[:, 0] = tokenizer.bos_token_id
    ours = load(converted / name, gguf_file="f32.gguf")(ids).logits[:, CONTEXT // 2 : -1].log_softmax(-1)
    # llama.cpp's file clips anything 16 below the likeliest token.
    gap = (ours.clamp(min=ours.amax(-1, keepdim=True) - 16) - theirs).abs().max()
    print(f"{name}: largest gap {gap:.1e}, among values with a deviation of {theirs.std():.2f}")
    assert gap < 1e-3
