"""Random recipes against lists."""

from hypothesis import given, settings
from hypothesis import strategies as st

import tensorwell as tw
from tests.dataset.model import recipes
from tests.dataset.rows import plain, stream


def rows_of(batch):
    if not isinstance(batch, dict):
        return batch
    columns = map(rows_of, batch.values())
    return [dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True)]


@settings(max_examples=200)
@given(recipes(), st.integers(1, 9))
def test_a_recipe_gives_what_lists_do(recipe, batch_size):
    ds, expected = recipe
    assert len(ds) == len(expected)
    assert stream(ds) == expected
    assert rows_of(plain(ds[::-1])) == expected[::-1]
    assert [row for b in stream(tw.Loader(ds, batch_size)) for row in rows_of(b)] == expected


@given(recipes(), st.sampled_from([True, tw.BlockShuffle(6, lanes=2)]))
def test_a_shuffle_gives_each_row_once(recipe, shuffle):
    ds, expected = recipe
    found = stream(tw.Loader(ds, None, shuffle=shuffle))
    assert sorted(map(repr, found)) == sorted(map(repr, expected))
