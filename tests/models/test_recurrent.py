"""Gated DeltaNet, short convolutions and M-RoPE, on shrunk published configs, against stock on each document alone."""

import functools
import sys

import pytest
import torch
from transformers import AutoModelForImageTextToText, DataCollatorWithFlattening

from hf_moe_shard.kernels import BACKEND_VARIABLE
from hf_moe_shard.models import recurrent
from hf_moe_shard.models.documents import packing_obstacle
from tests.families import load, load_stock
from tests.sweep import write_stock

QWEN = "Qwen/Qwen3.5-35B-A3B"
HYBRIDS = [QWEN, "qwen3_next", "lara_mini", "lfm2_moe"]
MROPE = ["Qwen/Qwen3-VL-30B-A3B-Instruct", "glm4v_moe", "ernie4_5_vl_moe", "qwen3_omni_moe_thinker"]
# Documents, and runs of padding as negative lengths. The first row's only boundary lies at padding.
ROWS = [[-2, 9, -3, 70, -1], [1, 2, 13, 66, 3]]
FROZEN = ("conv.conv", "conv1d", "norm")
"""As under a LoRA, so that our kernels run. All else trains."""


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    @functools.cache
    def written(name):
        folder = tmp_path_factory.mktemp("hybrid")
        return folder, write_stock(name, folder)

    def make(name, auto=None):
        folder, usual = written(name)
        models = load(folder, auto=auto or usual), load_stock(folder, auto=auto or usual)
        # As initialised, a state is forgotten within a token or two, which would hide a leak.
        for module in (module for model in models for module in model.modules() if hasattr(module, "A_log")):
            module.A_log.data -= 5
        return models

    return make


def pack(rows):
    spans = [[torch.arange(n) if n > 0 else torch.full((-n,), -1) for n in row] for row in rows]
    positions = torch.stack([torch.cat(row) for row in spans])
    ids = torch.randint(3, 100, positions.shape)
    return {"input_ids": ids, "position_ids": positions.clamp(min=0), "attention_mask": (positions >= 0).long()}


def assert_pack_equals_documents(ours, stock, rows=ROWS, frozen=FROZEN, **extra):
    inputs = pack(rows)
    for model in (ours, stock):
        for name, parameter in model.train().named_parameters():
            parameter.requires_grad = not any(part in name for part in frozen)
    tokens = inputs["input_ids"]
    labels = tokens.masked_fill(inputs["attention_mask"] == 0, -100)
    # As in stock, a row's first token would be predicted from the padding before it.
    labels[inputs["attention_mask"].cumsum(1) == 1] = -100
    found = ours(**inputs | extra, labels=labels)
    # Another call, with other boundaries, comes between this one's forward and its backward.
    ours(**pack([[4, 9]]))
    (found.loss_sum / found.num_tokens).backward()
    pieces = [zip(row, ids.split(list(map(abs, row))), strict=True) for row, ids in zip(rows, tokens, strict=True)]
    documents = [ids for row in pieces for length, ids in row if length > 1]
    losses = [
        torch.nn.functional.cross_entropy(stock(ids[None], use_cache=False).logits[0, :-1], ids[1:], reduction="none")
        for ids in documents
    ]
    (expected := torch.cat(losses).mean()).backward()
    torch.testing.assert_close(found.loss_sum / found.num_tokens, expected, rtol=1e-5, atol=0)
    for name, parameter in stock.named_parameters():
        if parameter.grad is not None:
            error = (ours.get_parameter(name).grad - parameter.grad).norm()
            assert error <= 1e-4 * parameter.grad.norm() + 1e-7, name


@pytest.mark.parametrize("name", HYBRIDS + MROPE)
def test_a_pack_gives_the_loss_and_gradients_of_its_documents(pair, name):
    assert_pack_equals_documents(*pair(name))


@pytest.mark.parametrize("name", [QWEN, *MROPE])
def test_with_one_mask_over_the_pack_and_the_whole_multimodal_model(pair, name):
    ours, stock = pair(name, AutoModelForImageTextToText)
    ours.set_attn_implementation("eager")
    assert_pack_equals_documents(ours, stock, [[5, 11]])


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_restarts_too(pair, reentrant):
    ours, stock = pair(QWEN)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_pack_equals_documents(ours, stock)


@pytest.mark.parametrize("name", [QWEN, "lfm2_moe"])
def test_without_our_kernels_and_with_every_weight_trained(pair, name, monkeypatch):
    monkeypatch.setenv(BACKEND_VARIABLE, "reference")
    assert_pack_equals_documents(*pair(name), frozen=())


def test_padding_alone_may_separate_two_documents(pair):
    assert_pack_equals_documents(*pair(QWEN), ROWS[:1])
    inputs = pack([[12]])
    inputs["attention_mask"][0, 5] = 0
    inputs = {name: torch.cat([value, value], 1) for name, value in inputs.items()}
    with pytest.raises(ValueError, match="padding only between documents"):
        pair(QWEN)[0](**inputs)


@pytest.mark.parametrize("lengths", [[12], [5, 12]])
def test_a_collators_own_boundaries_and_positions_on_four_axes(pair, lengths):
    ours, stock = pair(QWEN)
    documents = [torch.randint(3, 100, (1, length)) for length in lengths]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    inputs = collate([{"input_ids": ids[0].tolist()} for ids in documents]) | {"labels": None}
    expected = torch.cat([stock(ids).logits for ids in documents], 1)
    for positions in (inputs["position_ids"], inputs["position_ids"].expand(4, -1, -1)):
        torch.testing.assert_close(ours(**inputs | {"position_ids": positions}).logits, expected, rtol=1e-4, atol=1e-4)


def test_packs_with_images_and_replaced_layers_are_refused(pair):
    ours, inputs = pair(QWEN, AutoModelForImageTextToText)[0], pack([[5, 11]])
    grid = inputs["position_ids"].repeat(3, 1, 1)
    grid[1, 0, 8] -= 1
    for extra in ({"pixel_values": torch.zeros(4, 8)}, {"position_ids": grid}):
        with pytest.raises(ValueError, match="can hold only text"):
            ours(**inputs | extra)
    layer = ours.model.language_model.layers[0].linear_attn
    layer.forward = functools.partial(layer.stock_class.forward, layer)
    assert packing_obstacle(ours) == "model.language_model.layers.0.linear_attn.conv1d"


@pytest.mark.parametrize("name", [QWEN, "lfm2_moe"])
def test_cached_prefill_and_decoding_with_left_padding(pair, name):
    inputs, results = pack([[-3, 38], [41]]), []
    for model in pair(name):
        cache, logits = None, []
        for start, end in ((0, 20), (20, 21), (21, 40), (40, 41)):
            with torch.no_grad():
                step = {
                    "input_ids": inputs["input_ids"][:, start:end],
                    "attention_mask": inputs["attention_mask"][:, :end],
                }
                out = model.eval()(**step, cache=cache, use_cache=True)
            cache = out.cache
            logits.append(out.logits)
        results.append(torch.cat(logits, 1)[:, 3:])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_flash_linear_attention_gets_one_row_and_its_boundaries(monkeypatch):
    """Tensors on the meta device stand in for a GPU's, and a recorder for the library."""
    calls = []

    def library(q, k, v, g, beta, cu_seqlens, use_qk_l2norm_in_kernel):
        calls.append((q.shape[:2], cu_seqlens.shape, use_qk_l2norm_in_kernel))
        return v, None

    monkeypatch.setattr(recurrent, "is_flash_linear_attention_available", lambda: True)
    heads, gates = torch.empty(2, 10, 4, 16, device="meta"), torch.empty(2, 10, 4, device="meta")
    options = {"initial_state": None, "use_qk_l2norm_in_kernel": True, "document_lengths": [4, 6, 10]}
    out, _ = recurrent._delta_rule(library, heads, heads, heads, g=gates, beta=gates, **options)
    assert out.shape == heads.shape and calls == [((1, 20), (4,), True)]


def test_stock_models_are_left_alone_and_torch_compile_sees_our_functions(pair):
    ours, stock = pair(QWEN)
    assert not recurrent.restarts(stock.model.layers[0].linear_attn)
    assert not isinstance(sys.modules[type(stock).__module__].causal_conv1d_forward, functools.partial)
    x, layer = torch.randn(1, 12, 64), ours.model.layers[0].linear_attn
    expected = torch.cat([stock.model.layers[0].linear_attn(part) for part in x.split([5, 7], 1)], 1)
    found = torch.compile(layer, backend="eager")(x, document_lengths=[5, 7])
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
