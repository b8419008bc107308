import os
import threading

import pytest

from hf_moe_shard.files import staged


@pytest.fixture
def syncs(monkeypatch, tmp_path):
    """What the destination holds at each fsync of this test's file."""
    seen, file = [], tmp_path / "out/file"

    def record(descriptor):
        # An adapter that an earlier test saved may still be on its way to the disk, in a thread.
        if any(os.path.samestat(os.fstat(descriptor), path.stat()) for path in tmp_path.rglob("file")):
            seen.append(file.exists() and file.read_text())

    monkeypatch.setattr(os, "fsync", record)
    return seen


def write(folder, text, **options):
    before = set(threading.enumerate())
    with staged(folder, **options) as stage:
        (stage / "file").write_text(text)
    for thread in set(threading.enumerate()) - before:
        thread.join()


def test_a_file_is_on_disk_before_it_appears(tmp_path, syncs):
    write(tmp_path / "out", "new")
    assert syncs == [False]


def test_without_waiting_it_is_still_forced_and_replaces_nothing_before_that(tmp_path, syncs):
    write(tmp_path / "out", "old", wait_for_disk=False)
    write(tmp_path / "out", "new", wait_for_disk=False)
    assert syncs == ["old", "old"]
    assert (tmp_path / "out/file").read_text() == "new"
