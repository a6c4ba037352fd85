"""Large files are written back early, which must hide no failure of the disk."""

import ctypes
import errno

import numpy as np
import pytest

import tensorwell as tw
from tensorwell._storage import disk

CELLS = np.ones(1 << 19, np.int32)


def fail_with(code, monkeypatch):
    def call(*_):
        ctypes.set_errno(code)
        return -1

    monkeypatch.setattr(disk, "_sync_file_range", call)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_a_failure_of_the_disk_stops_the_commit(tmp_path, monkeypatch, code):
    db = tw.open(tmp_path, mode="a")
    fail_with(code, monkeypatch)
    with pytest.raises(tw.StorageError, match="Cannot write"):
        db.create_tensor("x", data=CELLS, codec="none")
    assert db.version == 0


def test_a_system_without_the_call_works(tmp_path, monkeypatch):
    fail_with(errno.ENOSYS, monkeypatch)
    tw.open(tmp_path, mode="a").create_tensor("x", data=CELLS, codec="none")
    assert np.array_equal(tw.open(tmp_path)["x"][:], CELLS)
