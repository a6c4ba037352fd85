"""Transforms in worker processes that draw from Python's, NumPy's or torch's global generator."""

import random
import sys
from itertools import islice

import numpy as np

import tensorwell as tw
from tests.dataset.rows import joined, numbers, saved, stream


def drawing():
    """Through the modules, and through functions that are bound to their generators."""
    bound = {"python's own": random.random, "numpy's own": np.random.rand}

    def draw(_):
        draws = {name: function() for name, function in bound.items()}
        return draws | {"python": random.random(), "numpy": np.random.rand()}

    return tw.concat([numbers(15).map_rows(draw)] * 2)


def two_epochs(workers=1, state=None, **options):
    with tw.Loader(drawing(), 4, executor="process", workers=workers, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return stream(loader.repeat(2))


def test_draws_repeat_with_any_workers_and_after_a_resume():
    unbroken = two_epochs(last="pad", seed=3)
    assert two_epochs(2, last="pad", seed=3, memory=1) == unbroken
    local = tw.Loader(drawing(), 4, seed=3)
    list(islice(local, 3))
    assert two_epochs(state=saved(local), last="pad") == unbroken[3:]


def test_draws_differ_between_batches_epochs_ranks_seeds_and_generators():
    runs = [{"local": True, "rank": rank, "world_size": 2} for rank in range(2)] + [{"seed": 1}]
    batches = [batch for options in runs for batch in two_epochs(**options)]
    draws = [draw for batch in batches for column in batch.values() for draw in column]
    assert len(set(draws)) == len(draws) == 3 * 2 * 30 * 4


def test_the_user_s_own_generators_are_left_alone():
    for options in ({"workers": 0}, {"workers": 1}, {"workers": 1, "executor": "process"}):
        before = random.getstate(), str(np.random.get_state())
        with tw.Loader(numbers(8).map(lambda batch: batch), 4, **options) as loader:
            list(loader)
        assert (random.getstate(), str(np.random.get_state())) == before


def test_workers_do_not_import_torch():
    ds = numbers(4).map_rows(lambda _: {"x": "torch" in sys.modules}, schema={"x": ("bool", ())})
    with tw.Loader(ds, 2, executor="process", workers=1) as loader:
        assert joined(loader, "x") == [False] * 4


def test_torch_is_seeded_even_where_a_transform_imports_it():
    def draw(batch):
        import torch

        return {"x": torch.rand(len(batch["x"]), dtype=torch.float64).numpy()}

    ds = numbers(8).map(draw, schema={"x": ("float64", ())})
    with tw.Loader(ds, 2, executor="process", workers=1) as loader:
        first, second = joined(loader, "x"), joined(loader, "x")
        loader.set_epoch(0)
        assert joined(loader, "x") == first
    assert len({*first, *second}) == 16
