import struct
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from hf_moe_shard import MoeShardConfig, Session
from hf_moe_shard.kernels.reference import note_slow_path
from hf_moe_shard.models.checkpoints import CheckpointError, gguf
from tests.families import load, load_stock, logits_of
from tests.gguf_files import ARCHITECTURES, wide, write_gguf
from tests.models.test_quantized_checkpoints import assert_trains_as_decoded


@pytest.fixture
def source(checkpoint):
    def make(family="qwen3_moe"):
        # Random blocks are large, so soften what Granite would otherwise not scale.
        return checkpoint(family, **wide(family), **({"attention_multiplier": 0.02} if family == "granitemoe" else {}))

    return make


def open_gguf(folder, name="model.gguf", **loading):
    config = MoeShardConfig.from_pretrained(folder, gguf_file=name)
    return AutoModelForCausalLM.from_pretrained(folder, config=config, gguf_file=name, **loading)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_values_logits_and_gradients(source, tmp_path, family):
    decoded = write_gguf(source(family), tmp_path)
    model = open_gguf(tmp_path)
    assert model.dtype == torch.float32, "these norms are not exact in bf16"
    assert_trains_as_decoded(model, decoded, tmp_path)


def test_split_files_mixed_halves_and_a_type_with_no_decoder(source, tmp_path, caplog):
    note_slow_path.cache_clear()
    decoded = write_gguf(source(), tmp_path, {"ffn_up_exps": "Q3_K", "attn_q": "IQ2_XXS"}, split_max_tensors=9)
    first = min(tmp_path.glob("*.gguf"))
    torch.testing.assert_close(
        logits_of(open_gguf(tmp_path, first.name)), logits_of(load_stock(decoded)), rtol=0, atol=2e-4
    )
    assert "IQ2_XXS" in caplog.text and "slower" in caplog.text
    first.rename(tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="one of 3 parts"):
        open_gguf(tmp_path)


def in_mapped_file(tensors, folder):
    """The names of those that lie in a mapped file of that folder."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    return [name for name, tensor in tensors.items() if any(tensor.data_ptr() in span for span in spans)]


def test_weights_stay_in_the_mapped_file(source, tmp_path):
    write_gguf(source(), tmp_path)
    model = open_gguf(tmp_path, dtype=torch.bfloat16)
    large = {name: p for name, p in model.named_parameters() if "norm" not in name and not name.endswith("gate.weight")}
    assert in_mapped_file(large, tmp_path) == list(large)
    assert logits_of(model).dtype == torch.bfloat16


@pytest.mark.parametrize("key", ["expert_count", "expert_used_count", "expert_feed_forward_length"])
def test_missing_metadata_is_named(source, tmp_path, key):
    write_gguf(source(), tmp_path, leave_out=key)
    with pytest.raises(ValueError, match=f"qwen3moe.{key}"):
        open_gguf(tmp_path)


def test_bad_files_are_named(source, tmp_path):
    write_gguf(source(), tmp_path / "other", architecture="dbrx")
    with pytest.raises(ValueError, match="architecture 'dbrx'"):
        open_gguf(tmp_path / "other")
    write_gguf(source(), tmp_path)
    data = (tmp_path / "model.gguf").read_bytes()
    for name, damaged, message in (
        ("cut.gguf", data[:-100], "does not fit in the file"),
        ("huge.gguf", data[:8] + struct.pack("<Q", 2**60) + data[16:], "more than the file holds"),
        ("text.gguf", b"version https://git-lfs.github.com/spec/v1", "does not start as"),
        ("renamed.gguf", data.replace(b"blk.1.attn_v.", b"blk.1.attn_x."), r"(?s)v_proj\.weight.*attn_x"),
    ):
        (tmp_path / name).write_bytes(damaged)
        with pytest.raises(ValueError, match=message):
            load(tmp_path, gguf_file=name)


def test_whole_files_named_as_parts_are_refused(source, tmp_path):
    write_gguf(source(), tmp_path)
    for number in (1, 2):
        (tmp_path / f"m-0000{number}-of-00002.gguf").hardlink_to(tmp_path / "model.gguf")
    with pytest.raises(CheckpointError, match="keep their names as published"):
        open_gguf(tmp_path, "m-00001-of-00002.gguf")


def test_a_damaged_header_is_read_or_refused(source, tmp_path):
    write_gguf(source(), tmp_path)
    data, refused = (tmp_path / "model.gguf").read_bytes(), []

    @given(at=st.integers(0, 2200), byte=st.integers(0, 255))
    def damage(at, byte):
        path = tmp_path / f"{at}-{byte}.gguf"
        path.write_bytes(data[:at] + bytes([byte]) + data[at + 1 :])
        try:
            assert all(t.start + t.size <= len(data) for t in gguf.read_header([str(path)]).tensors.values())
        except CheckpointError:
            refused.append(at)

    damage()
    assert refused


def test_the_header_is_read_once_and_a_session_reports_where_it_runs(source, tmp_path, monkeypatch):
    write_gguf(source(), tmp_path)
    reads, reader = [], gguf.file._Reader
    monkeypatch.setattr(gguf.file, "_Reader", lambda data: reads.append(1) or reader(data))
    model = open_gguf(tmp_path)
    session = Session(model, compiled=False)
    session.generate([3, 4], 2)
    assert reads == [1]
    assert (session.device.type, session.context_length) == ("cpu", model.config.max_position_embeddings)
