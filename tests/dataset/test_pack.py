"""`pack` with several fields, a separator and whole documents."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorwell as tw
from tests.dataset.rows import plain, saved
from tests.loader.pipelines import WIDTH, naive_packs


def documents(sizes):
    tokens = [np.arange(size) + 100 * n + 1 for n, size in enumerate(sizes)]
    columns = {"tokens": tokens, "labels": [-row for row in tokens]}
    return tw.dataset({name: tw.Ragged.from_rows(own, np.int32) for name, own in columns.items()})


@given(st.lists(st.integers(0, 40), min_size=1), st.booleans(), st.sampled_from([None, 0, 7]))
def test_packs_are_those_of_lists(sizes, whole, separator):
    ds = documents(sizes)
    ends = None if separator is None else {"tokens": separator}
    packed = ds.pack(["tokens", "labels"], WIDTH, whole=whole, pad={"labels": -100}, separator=ends)
    expected = naive_packs(map(plain, ds.with_index()), whole, separator)
    assert list(map(plain, packed.with_index())) == expected


def test_whole_rows_are_nearly_full_and_cut_no_document_that_fits():
    sizes = np.random.default_rng(0).lognormal(3.5, 1, 30_000).astype(int) + 1
    tokens = tw.Ragged(np.arange(sizes.sum(), dtype=np.int32), sizes[:, None])
    batch = tw.dataset({"tokens": tokens}).pack("tokens", 512, whole=True, pad=-1)[:]
    real = batch["segment_ids"] > 0
    assert real.mean() > 0.995 and (batch["tokens"][~real] == -1).all()
    assert np.array_equal(np.sort(batch["tokens"][real]), tokens.values)
    assert np.count_nonzero(real & (batch["positions"] == 0)) == np.ceil(sizes / 512).sum()


def test_a_null_row_has_no_separator_and_an_empty_one_has():
    packed = tw.dataset({"x": [[1], None, [], [2]]}).pack("x", 6, whole=True, separator=9)
    assert plain(packed[0])["x"] == [1, 9, 9, 2, 9, 0]


def test_items_may_be_vectors_or_text():
    frames = tw.Ragged.from_rows([np.full((2, 2), 0.5), np.ones((1, 2))])
    ds = tw.dataset({"frames": frames, "words": [["a", "b"], ["c"]]})
    ends = {"frames": -1, "words": "."}
    row = plain(ds.pack(["frames", "words"], 6, whole=True, separator=ends)[0])
    assert row["frames"] == [[0.5] * 2] * 2 + [[-1] * 2, [1] * 2, [-1] * 2, [0] * 2]
    assert row["words"] == ["a", "b", ".", "c", ".", ""]


def test_pieces_of_long_documents_keep_their_separators():
    ds = documents([100_001, 5, 70_000]).pack("tokens", 4, whole=True, separator=-1)
    assert ds[[25_000, 0, -1]]["tokens"].tolist() == [
        [100_001, -1, 105, -1],
        [1, 2, 3, 4],
        [-1, 0, 0, 0],
    ]


def test_a_state_from_another_packing_is_refused():
    ds = documents([4] * 5)
    with pytest.raises(tw.StateError, match="whole"):
        state = saved(tw.Loader(ds.pack("tokens", 4, whole=True), 2))
        tw.Loader(ds.pack("tokens", 4), 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        (["x", "y"], {}, "row 1 of the source has 1 items in 'x' and 2 in 'y'"),
        ("x", {"pad": 0.5}, "pad is 0.5"),
        ("x", {"separator": "end"}, "separator is 'end'"),
        ("x", {"separator": [1, 2]}, r"separator is \[1, 2\]"),
        ("x", {"pad": {"z": 1}}, "'z'"),
    ],
)
def test_a_mistake_is_refused_at_definition(fields, options, message):
    with pytest.raises(tw.TensorwellError, match=message):
        tw.dataset({"x": [[1, 2], [3]], "y": [[1, 2], [3, 4]]}).take([0, 1, 1]).pack(
            fields, 2, **options
        )
