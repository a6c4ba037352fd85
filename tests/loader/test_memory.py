"""Rows that turn out large are read a few at a time."""

import numpy as np
import pytest

import tensorwell as tw
from tests.dataset.rows import Counting, joined
from tests.watching import with_peak

WIDTH = 100_000


class Long(tw.Source):
    """100 MB of ragged rows. Row `r` holds `r % 251` throughout."""

    def __init__(self):
        self.schema = {"cells": tw.Field("uint8", (None,))}

    def __len__(self):
        return 1000

    def read(self, rows, fields):
        cells = (rows % 251).astype(np.uint8).repeat(WIDTH)
        return {"cells": tw.Ragged(cells, [WIDTH] * len(rows))}


def first_cells(batch):
    return {"first": [row[0] for row in batch["cells"]]}


def test_a_map_that_shrinks_its_rows_stays_within_memory():
    loader = tw.Loader(tw.dataset(Long()).map(first_cells), 4, workers=2, memory="8MB")
    found, peak = with_peak(lambda: joined(loader, "first"))
    assert found == [row % 251 for row in range(1000)] and peak < 8e6


def test_packing_long_rows_stays_within_memory():
    ds = tw.dataset(Long()).take(slice(300)).pack("cells", 30_001).with_index()
    loader = tw.Loader(ds, 16, shuffle=True, samples_per_epoch=64, workers=0)
    assert all(np.array_equal(batch["cells"], batch["index"] % 251) for batch in loader)
    short = tw.dataset(Long()).pack("cells", 64)
    loader = tw.Loader(short, 8, shuffle=True, samples_per_epoch=1000, workers=2, memory="8MB")
    count, peak = with_peak(lambda: sum(1 for _ in loader))
    assert count == 125 and peak < 8e6


@pytest.mark.parametrize(
    "count",
    [
        lambda ds: len(ds.filter(lambda batch: batch["cells"].shapes[:, 0] > 0)),
        lambda ds: len(ds.map(first_cells).sort("first")),
        lambda ds: sum(1 for _ in ds),
    ],
)
def test_going_through_every_row_holds_a_part_of_them(count):
    found, peak = with_peak(lambda: count(tw.dataset(Long())))
    assert found == 1000 and peak < 40e6


@pytest.mark.parametrize(
    "recipe",
    [
        lambda ds: ds.keep("x").map(dict),
        lambda ds: ds.windows({0: "x", 1: "x"}),
        lambda ds: tw.concat([ds, ds]).windows(2).with_index().keep("x", "index"),
    ],
)
def test_a_field_that_is_left_out_is_not_fetched_ahead(recipe):
    source, asked = Counting(1000), set()
    source.costly, source.read_ahead = True, lambda rows, fields: asked.update(fields)
    list(tw.Loader(recipe(tw.dataset(source)), 20, shuffle=tw.BlockShuffle(100)))
    assert asked == {"x"}
