"""An output is the old one or the new one, whenever its writer dies."""

import itertools
import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

from hf_moe_shard.files import check_new, owning, staged

OLD = {"model-1-of-2": "old", "model-2-of-2": "old", "config": "old", "second/weights": "old"}
NEW = {"model-1-of-1": "new", "config": "new", "second/weights": "new", "third/weights": "new"}
MINE = {"notes": "mine", "checkpoint-1/config": "mine"}


def write(folder, files):
    with staged(folder, replaces=["model-*"]) as stage:
        for name, text in files.items():
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_text(text)


def read(folder):
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_text() for name, path in files.items() if not name.startswith(".")}


def in_child(function):
    """Its exit status."""
    if not (child := os.fork()):
        try:
            function()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def write_until_killed(folder, last_call, links):
    calls = itertools.count()

    def mortal(real):
        return lambda *args, **kwargs: os._exit(9) if next(calls) == last_call else real(*args, **kwargs)

    def unsupported(*_):
        raise PermissionError

    for name in ("rename", "replace", "symlink", "link", "unlink", "fsync"):
        setattr(os, name, mortal(getattr(os, name)))
    if not links:
        os.symlink = unsupported
    write(folder, NEW)


@pytest.mark.parametrize(("before", "links"), [(OLD | MINE, True), ({}, True), (OLD | MINE, False)])
def test_a_kill_at_any_system_call(tmp_path, before, links):
    folder, after, outcomes = tmp_path / "out", NEW | (MINE if before else {}), []
    for call in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        if before:
            write(folder, before)
        status = in_child(lambda call=call: write_until_killed(folder, call, links))
        found = read(folder)
        assert found in (before, after) if links else not {"old", "new"} <= set(found.values())
        with staged(folder):
            pass
        outcomes.append(read(folder))
        assert outcomes[-1] == found if links else NEW.items() <= outcomes[-1].items() or outcomes[-1] == before
        assert not [path for path in tmp_path.rglob("*") if path.is_symlink() or path.match(".partial-*/*/")]
        if status != 9:
            break
    assert (status, outcomes[0], outcomes[-1]) == (0, before, after)
    assert not list(tmp_path.rglob(".*"))


def test_writers_at_one_time_leave_one_output_and_each_other_alone(tmp_path):
    with staged(tmp_path / "slow") as stage, ThreadPoolExecutor(4) as pool:
        (stage / "file").write_text("slow")
        list(pool.map(lambda n: write(tmp_path / "out", dict.fromkeys(NEW, str(n))), range(12)))
    assert read(tmp_path / "slow") == {"file": "slow"}
    assert read(tmp_path / "out").keys() == NEW.keys() and len(set(read(tmp_path / "out").values())) == 1


def test_a_nested_write_appears_with_the_outer_one(tmp_path):
    write(tmp_path, OLD)
    with staged(tmp_path):
        write(tmp_path, NEW)
        assert read(tmp_path) == OLD
    assert read(tmp_path) == NEW


def test_a_file_is_on_disk_before_it_appears(tmp_path, monkeypatch):
    write(tmp_path, {"file": "old"})
    seen = []
    monkeypatch.setattr(os, "fsync", lambda _: seen.append(read(tmp_path)))
    write(tmp_path, {"file": "new"})
    assert seen == [{"file": "old"}]


@pytest.mark.parametrize("save", [save_file, torch.save, lambda _, path: path.write_bytes(bytes(1 << 16))])
def test_a_full_disk_is_named_whoever_writes(tmp_path, save):
    write(tmp_path, OLD)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=f"^No space left to write {tmp_path}"), staged(tmp_path) as stage:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            save({"weight": torch.ones(1 << 14)}, stage / "config")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read(tmp_path) == OLD and not list(tmp_path.glob(".*"))


def test_a_folder_has_one_owner_until_that_dies(tmp_path):
    assert in_child(lambda: (owning(tmp_path), os._exit(9))) == 9
    with owning(tmp_path), owning(tmp_path), ThreadPoolExecutor() as pool:
        assert in_child(lambda: owning(tmp_path)) == 1
        assert "Another run" in str(pool.submit(owning, tmp_path).exception())
    check_new(tmp_path, overwrite=False)
