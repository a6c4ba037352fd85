"""Data that comes from the disk is also read from end to end, where that pays."""

from itertools import count

import numpy as np
import pytest

import tensorwell as tw
from tensorwell._db.query import advice
from tensorwell._layout.fetch import cold

ROWS, WIDTH = 20_000, 500


@pytest.fixture(scope="module")
def location(tmp_path_factory):
    db = tw.open(folder := tmp_path_factory.mktemp("cold"), mode="a")
    db.create_dimension("rows")
    for name in ("wanted", "other"):
        db.create_tensor(name, "uint8", ("rows", WIDTH), codec="none")
    for rows in np.split(np.arange(ROWS), 20):
        cells = (rows % 251).repeat(WIDTH).reshape(-1, WIDTH)
        db.append("rows", {"wanted": cells, "other": cells})
    return folder


@pytest.fixture
def swept(monkeypatch):
    """The sizes of the pieces that are swept, on a disk that reads reach until all is swept."""
    sizes, blocks, real = [], count(), cold.will_need

    def blocks_read():
        return next(blocks) if sum(sizes) < ROWS * WIDTH else -1

    for module in (cold, advice):
        monkeypatch.setattr(module, "blocks_read", blocks_read)
    monkeypatch.setattr(cold, "will_need", lambda piece: (sizes.append(len(piece)), real(piece)))
    return sizes


def wanted(location):
    return tw.dataset(tw.open(location), ["wanted"])


def read(ds):
    for batch in tw.Loader(ds.with_index(), 100, shuffle=True, workers=0):
        assert (batch["wanted"] == batch["index"][:, None] % 251).all()


def test_an_epoch_sweeps_its_own_fields_once(location, swept):
    read(wanted(location))
    assert ROWS * WIDTH < sum(swept) < 1.01 * ROWS * WIDTH


def test_the_sweep_keeps_in_proportion_to_the_rows(location, swept):
    ds = wanted(location)
    ds[np.arange(1)]  # This finds out that the disk is cold.
    ds[np.arange(100)]
    assert not swept
    ds[np.arange(150)]
    assert 0.4 <= sum(swept) / (ROWS * WIDTH) < 0.5


def test_data_that_leaves_the_page_cache_is_swept_again(location, swept):
    read(ds := wanted(location))
    for _ in range(10):  # A warm spell.
        ds[np.arange(100)]
    swept.clear()
    read(ds)
    assert ROWS * WIDTH < sum(swept) < 1.01 * ROWS * WIDTH


def test_data_that_stays_cold_is_swept_only_once(location, swept, monkeypatch):
    blocks = count()
    for module in (cold, advice):
        monkeypatch.setattr(module, "blocks_read", lambda: next(blocks))
    read(ds := wanted(location))
    read(ds)
    assert ROWS * WIDTH < sum(swept) < 1.01 * ROWS * WIDTH


def test_data_too_large_for_memory_is_not_swept(location, swept, monkeypatch):
    monkeypatch.setattr(cold, "usable_memory", lambda: ROWS * WIDTH)
    read(wanted(location))
    assert not swept


def test_data_in_the_page_cache_is_not_swept(location, swept, monkeypatch):
    for module in (cold, advice):
        monkeypatch.setattr(module, "blocks_read", lambda: 0)
    read(wanted(location))
    assert not swept
