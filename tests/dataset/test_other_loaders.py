"""Datasets in torch's own `DataLoader`, which has no epochs and no nulls."""

import numpy as np
import pytest
from torch.utils import data

import tensorwell as tw
from tests.dataset.rows import joined, numbers


def noisy(batch, rng):
    return {"x": batch["x"] + rng.integers(1000)}


VARYING = {
    "mix": lambda: tw.mix([numbers(40), numbers(4, 40)], [1, 1]),
    "beneath others": lambda: tw.mix([numbers(40), numbers(4)], [1, 1]).map(dict).with_index(),
    "map": lambda: numbers(8).map(noisy, rng=True),
    "map_rows in a concat": lambda: tw.concat([numbers(4), numbers(4).map_rows(noisy, rng=True)]),
    "map in a mix": lambda: tw.mix([numbers(4), numbers(4).map(noisy, rng=True)], [1, 1]),
}


class Wrapper(data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.rows[row]


class Stream(data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("name", VARYING)
def test_what_varies_by_epoch_is_refused_however_it_is_wrapped(name):
    ds = VARYING[name]()
    halves = data.random_split(ds, [0.5, 0.5])
    for rows in (ds, *halves, data.ConcatDataset([ds]), Wrapper(ds), Stream(ds)):
        for batch_size in (2, None):
            with pytest.raises(tw.SchemaError, match=r"tensorwell\.torch\.Loader"):
                next(iter(data.DataLoader(rows, batch_size)))
    assert ds[0]["x"] == ds[:]["x"][0] == next(iter(ds))["x"] == data.Subset(ds, [0])[0]["x"]


def test_workers_refuse_too():
    rows = Wrapper(VARYING["mix"]())
    with pytest.raises(tw.SchemaError, match=r"tensorwell\.torch\.Loader"):
        list(data.DataLoader(rows, 8, num_workers=1, multiprocessing_context="fork"))


def test_a_mix_with_every_row_in_every_epoch_is_read():
    mixed = tw.mix([numbers(6), numbers(2, 6)], [1, 1], length=12)
    assert sorted(joined(data.DataLoader(mixed, 4), "x")) == [*range(6), 6, 6, 6, 7, 7, 7]


def test_a_null_gets_no_value_from_a_concat_dataset():
    ds = tw.dataset({"x": np.ma.MaskedArray([[1, 2], [3, 4]], [[0, 0], [1, 1]])})
    batches = iter(data.DataLoader(data.ConcatDataset([ds]), 1))
    assert next(batches)["x"].tolist() == [[1, 2]]
    with pytest.raises(tw.SchemaError, match="fill_nulls"):
        next(batches)
    (rows,) = data.DataLoader(Wrapper(ds), 2, collate_fn=list)
    assert rows[1]["x"].mask.all()


class Wrapped(data.IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loader_is_not_frozen_or_doubled_in_torchs_workers():
    def rows(workers, **options):
        loader = tw.Loader(tw.dataset({"n": np.arange(8)}), 4, **options)
        outer = data.DataLoader(Wrapped(loader), None, num_workers=workers)
        return [n for batch in outer for n in batch["n"].tolist()]

    assert rows(1) == sorted(rows(0, shuffle=True)) == list(range(8))
    for workers, shuffle in ((1, True), (2, False)):
        with pytest.raises(tw.SchemaError, match="num_workers=0"):
            rows(workers, shuffle=shuffle)
