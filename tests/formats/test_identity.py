"""Saved loader states hold a source's identity, so the same files must always give the same one."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import tensorwell as tw
from tests.formats.support import saved_recipe


def save_idx(path, value):
    path.write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 2, value, 7]))


def test_identities_never_change(tmp_path):
    save_idx(tmp_path / "x.idx", 1)
    (tmp_path / "x.csv").write_text("x\n1\n2\n")
    stores = [tmp_path / f"x{number}.zarr" for number in range(2)]
    for number, store in enumerate(stores):
        zarr.create_array(store, data=np.arange(20, dtype="<i8") + number)
    locations = tmp_path / "x.idx", tmp_path / "x.csv", stores[0], stores
    assert [saved_recipe(tw.dataset(location)) for location in locations] == [
        ["source files::2:f4f67cc51a43ba89"],
        ["source files::2:f36d667261345ba8"],
        ["source files::20:dfb8c387ac9d9e7e"],
        ["source files::40:dc411f430275b83c"],
    ]


@pytest.mark.parametrize("ending", ["idx", "npz", "parquet"])
def test_the_order_of_the_middle_files_counts(tmp_path, ending):
    paths = [tmp_path / f"x{number}.{ending}" for number in range(4)]
    for number, path in enumerate(paths):
        if ending == "idx":
            save_idx(path, number)
        elif ending == "npz":
            np.savez(path, x=[number])
        else:
            pq.write_table(pa.table({"x": [number]}), path)
    swapped = [paths[index] for index in (0, 2, 1, 3)]
    state = tw.Loader(tw.dataset(paths), 1).state_dict()
    with pytest.raises(tw.StateError, match="differs in its recipe"):
        tw.Loader(tw.dataset(swapped), 1).load_state_dict(state)
