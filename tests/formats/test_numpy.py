import numpy as np
import pytest
from scipy import sparse

import tensorwell as tw
from tests.formats.support import Trap, block_edges, check, cut, ingested, refuses, why_unreadable
from tests.limits import set_limits

GRID = np.arange(60).reshape(5, 4, 3)
ARRAYS = {
    "plain": GRID.astype("f4"),
    "big_endian": GRID.astype(">i4"),
    "fortran": np.asfortranarray(GRID),
    "flags": GRID % 2 == 0,
    "complex": GRID * 1j,
    "times": np.array([1, 2, 3, 4, "NaT"], "M8[ns]"),
    "text": np.array(["a", "", "é🙂", "007", "b c"]),
    "blobs": np.array([b"a", b"", b"\xff", b"b", b"c"]),
    "hollow": np.zeros((5, 0)),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_one_npy(tmp_path, name):
    np.save(tmp_path / "x.npy", ARRAYS[name])
    check(tmp_path / "x.npy", {"x": ARRAYS[name]})
    np.save(tmp_path / "x.npy", ARRAYS[name][:0])
    check(tmp_path / "x.npy", {"none": []}, name="none")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS, rate=np.float32(0.5))
    check(tmp_path / "a.npz", ARRAYS)
    with ingested(tmp_path / "a.npz") as db:
        assert (db["rate"].dims, db["rate"][()]) == ((), 0.5)


@pytest.mark.filterwarnings("ignore:Stored array in format 3")
def test_records_give_a_field_each(tmp_path):
    records = np.zeros(3, [("名", "U2"), ("box", ">f4", (2,)), ("at", [("x", "i2")])])
    records["名"], records["box"], records["at"]["x"] = ["a", "b", "c"], [[1, 2]] * 3, [7, 8, 9]
    np.save(tmp_path / "r.npy", records)
    check(tmp_path / "r.npy", {"名": records["名"], "box": records["box"], "at.x": [7, 8, 9]})


def test_a_folder_of_fields_and_shards(tmp_path):
    for number, part in zip((2, 9, 10), np.array_split(GRID, 3), strict=True):
        np.save(tmp_path / f"x_{number}.npy", part)
    np.save(tmp_path / "y.npy", np.arange(5))
    check(tmp_path, {"x": GRID, "y": np.arange(5)})
    np.save(tmp_path / "x_11.npy", GRID[:, :2])
    refuses(tmp_path, "x_11.npy", "alike")


def test_a_list_of_npz_is_one_run_of_rows(tmp_path):
    np.savez(tmp_path / "b.npz", x=GRID[:2])
    np.savez(tmp_path / "a.npz", x=GRID[2:])
    check([tmp_path / "b.npz", tmp_path / "a.npz"], {"x": GRID})


def test_keras_names_become_splits(tmp_path):
    path = tmp_path / "mnist.npz"
    np.savez(path, x_train=GRID[:3], y_train=[1, 2, 3], x_test=GRID[3:], y_test=[4, 5])
    with ingested(path) as db:
        lengths = {name: split.dimensions for name, split in db.workspaces.items()}
        assert lengths == {"train": {"rows": 3}, "test": {"rows": 2}} and not db.tensors
    check(path, {"x": GRID[3:], "y": [4, 5]}, split="test")
    assert len(tw.dataset(path, ["x_train", "y_train"])) == len(tw.dataset(path, ["train/x"])) == 3


def test_arrays_of_other_lengths_need_a_choice(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, x=GRID, y=np.arange(5), classes=["cat", "dog"])
    refuses(path, "5 in 'x', 'y'; 2 in 'classes'", "like='x'")
    check(path, {"x": GRID, "y": np.arange(5)}, like="x")
    with ingested(path, like="x") as db:
        assert (db["classes"].dims, db["classes"][:].tolist()) == ((2,), ["cat", "dog"])
    assert len(tw.dataset(path, ["classes"])) == 2


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_scipy_matrices(tmp_path, layout, monkeypatch):
    set_limits(monkeypatch, ENTRIES_AT_ONCE=7)
    matrix = sparse.random_array((30, 8), density=0.3, random_state=0, format=layout)
    sparse.save_npz(tmp_path / "m.npz", matrix)
    assert check(tmp_path / "m.npz", {"m": matrix}).schema["m"].sparse


def test_pickled_objects_are_never_loaded(tmp_path):
    objects = np.array([Trap(tmp_path / "sprung")])
    np.save(tmp_path / "a.npy", objects)
    refuses(tmp_path / "a.npy", "pickled")
    np.savez(tmp_path / "a.npz", x=[1], objects=objects)
    check(tmp_path / "a.npz", {"x": [1]}, unreadable=["objects"])
    assert "holds pickled" in why_unreadable(tmp_path / "a.npz", "objects")
    assert not (tmp_path / "sprung").exists()


def test_arrays_saved_one_after_another_are_not_cut_to_the_first(tmp_path):
    with open(tmp_path / "two.npy", "wb") as file:
        np.save(file, GRID)
        np.save(file, GRID)
    refuses(tmp_path / "two.npy", "bytes")


def test_a_damaged_npz_fails_its_checksum(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(10_000))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[50_000] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    refuses(tmp_path / "a.npz", "CRC")


def test_a_file_cut_while_mapped_is_an_error(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(100_000))
    dataset = tw.dataset(tmp_path / "x.npy")
    dataset[[0]]
    cut(tmp_path / "x.npy", 0.1)
    with pytest.raises(tw.StateError, match="changed"):
        dataset[[99_999]]


def test_sparse_rows_from_many_blocks(tmp_path, monkeypatch):
    set_limits(monkeypatch, _SMALLEST_BLOCK=8)
    matrix = sparse.random_array((200, 8), density=0.1, random_state=0, format="csr", dtype="f4")
    sparse.save_npz(tmp_path / "m.npz", matrix)
    assert 1 < np.diff(block_edges(check(tmp_path / "m.npz", {"m": matrix}))).max() < 10


def test_uneven_arrays_suggest_the_largest(tmp_path):
    np.savez(tmp_path / "a.npz", classes=[0, 1], image=np.zeros((5, 4)), label=np.zeros(5))
    with pytest.raises(tw.FormatError, match="like='image'"):
        tw.dataset(tmp_path / "a.npz")
