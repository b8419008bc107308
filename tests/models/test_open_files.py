import copy
import gc
import os
import pickle

import psutil
import pytest
import torch
from safetensors.torch import save_file

from hf_moe_shard.models.checkpoints import CheckpointError, entries


def save(folder, value, shards=(1, 2)):
    """Replaces each file whole, as a save does."""
    paths = [str(folder / f"model-{shard:05}-of-00002.safetensors") for shard in shards]
    for shard, path in zip(shards, paths, strict=True):
        save_file({f"w{shard}": torch.full((4, 4), value)}, folder / "new")
        os.replace(folder / "new", path)
    (folder / "model.safetensors.index.json").write_text("{}")
    return paths


def test_a_save_after_the_files_are_opened_is_not_seen(tmp_path):
    found = entries.read_safetensors(save(tmp_path, 1.0))
    copies = [copy.deepcopy(found), pickle.loads(pickle.dumps(found))]
    assert all(other["w1"].whole().eq(1).all() for other in copies)
    save(tmp_path, 2.0)
    assert found["w2"].whole().eq(1).all() and found["w2"].mapped().eq(1).all()
    for other in copies:
        with pytest.raises(CheckpointError, match="changed while"):
            other["w2"].whole()


def test_a_file_rewritten_in_place_is_refused(tmp_path):
    paths = save(tmp_path, 1.0)
    os.utime(paths[0], (0, 0))
    found = entries.read_safetensors(paths)
    with open(paths[0], "r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    with pytest.raises(CheckpointError, match="changed while"):
        found["w1"].whole()


def test_a_save_while_the_files_are_opened_is_refused(tmp_path, monkeypatch):
    paths, stock = save(tmp_path, 1.0), entries.OpenFile
    monkeypatch.setattr(entries, "OpenFile", lambda path: [stock(path), save(tmp_path, 2.0)][0])
    with pytest.raises(CheckpointError, match="being saved over"):
        entries.read_safetensors(paths)


def test_shards_without_their_index_are_refused(tmp_path):
    paths = save(tmp_path, 1.0)
    save(tmp_path, 2.0, shards=[1])
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(CheckpointError, match="did not finish"):
        entries.read_safetensors(paths)


def test_files_close_with_their_entries(tmp_path):
    paths = save(tmp_path, 1.0)
    gc.collect()
    before = psutil.Process().num_fds()
    found = entries.read_safetensors(paths)
    assert psutil.Process().num_fds() == before + 2
    del found
    assert psutil.Process().num_fds() == before
