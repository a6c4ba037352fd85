"""Balanced, bucketed and packed batches: their speed, their waste, and resuming through them."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import drain, race, report
from benchmarks.workloads import BATCH, documents, small_rows, write_database

DOCUMENTS = 50_000
CLASSES = 1000
BUDGET = 8192
WIDTH, PACKED_ROWS = 4096, 8
PEERS = "grain", "datasets", "transformers", "trl"
Batches = Iterable[dict[str, np.ndarray]]


def unequal_classes(count: int) -> np.ndarray:
    """Class `c` has about 1 / (c + 1) as many rows as class 0, and at least one."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, CLASSES + 1)
    others = rng.choice(CLASSES, count - CLASSES, p=shares / shares.sum())
    return rng.permutation(np.append(others, np.arange(CLASSES)))


def write_documents(path: Path, rows: tw.Ragged) -> tw.Dataset:
    db = tw.open(path, mode="a")
    db.create_dimension("rows")
    db.create_tensor("input_ids", "int64", ("rows", None))
    db.create_tensor("label", "int64", ("rows",))
    db.append("rows", {"input_ids": rows, "label": unequal_classes(len(rows))})
    return tw.dataset(db)


def balancing(what: str, ds: tw.Dataset, epochs: int) -> None:
    powers, counts = (0, 0.5), np.bincount(ds.keep("label")[:]["label"])
    recipes = [ds, *(ds.balance("label", power=power) for power in powers)]
    loaders = [tw.Loader(recipe, BATCH, shuffle=True) for recipe in recipes]
    for power, loader in zip(powers, loaders[1:], strict=True):
        labels = np.concatenate([batch["label"] for batch in loader])
        expected = len(ds) * counts**power / (counts**power).sum()
        assert np.abs(np.bincount(labels) - expected).max() < 2
        assert (np.diff(labels) == 0).mean() < 0.01, "the classes come in runs"
    jobs = [lambda each=each: [drain(each) for _ in range(epochs)] for each in loaders]
    plain, *times = race(*jobs, rounds=21)
    for power, time in zip(powers, times, strict=True):
        note = f"{epochs * len(ds) / time:,.0f} rows/s"
        report(
            f"balance(power={power}) of {what}, against the plain loader", plain / time, note=note
        )


def bucketed(ds: tw.Dataset) -> tw.Loader:
    padded = ds.pad(mask="attention_mask")
    return tw.Loader(padded, tw.ByLength("input_ids", budget=BUDGET), shuffle=True)


def packed(ds: tw.Dataset, whole: bool, segments: bool = True) -> tw.Loader:
    packs = ds.pack("input_ids", WIDTH, whole=whole)
    return tw.Loader(packs if segments else packs.keep("input_ids"), PACKED_ROWS, shuffle=True)


def checked_share(batches: Batches, rows: tw.Ragged, whole: bool = True) -> float:
    """The share of an epoch's items that are tokens. Fails unless it holds the documents'."""
    pieces, items = [], 0
    for batch in batches:
        tokens = np.asarray(batch["input_ids"])
        mask = batch.get("attention_mask", np.ones_like(tokens))
        segments = np.asarray(batch.get("segment_ids", mask), np.int64)
        firsts = (np.diff(segments, prepend=0) != 0)[segments > 0]
        own = np.split(tokens[segments > 0], np.flatnonzero(firsts)[1:])
        if "segment_ids" in batch:
            positions = np.concatenate([np.arange(len(piece)) for piece in own])
            assert np.array_equal(np.asarray(batch["positions"])[segments > 0], positions)
        pieces += own
        items += tokens.size
    if whole:
        assert sorted(map(bytes, pieces)) == sorted(map(bytes, rows))
    else:
        stored = np.bincount(rows.values)
        lost = stored - np.bincount(np.concatenate(pieces), minlength=len(stored))
        assert lost.min() >= 0 and lost.sum() < WIDTH
    return sum(map(len, pieces)) / items


def waste(ds: tw.Dataset, rows: tw.Ragged) -> None:
    shuffled = tw.Loader(ds.pad(mask="attention_mask"), mean_rows(ds), shuffle=True)
    report("real tokens in plainly shuffled batches", 100 * checked_share(shuffled, rows), "%")
    loader = bucketed(ds)
    report(f"real tokens under ByLength(budget={BUDGET})", 100 * checked_share(loader, rows), "%")
    sizes = [batch["input_ids"].size for batch in loader]
    assert max(sizes) <= BUDGET and len(sizes) == len(loader)
    report("the share of that budget that batches use", 100 * np.mean(sizes) / BUDGET, "%")
    filled = checked_share(packed(ds, whole=True), rows)
    report(f"real tokens under pack({WIDTH}, whole=True)", 100 * filled, "%")


def mean_rows(ds: tw.Dataset) -> int:
    """The batch size that takes as many steps as the budget does."""
    return round(len(ds) / len(bucketed(ds)))


def resuming(what: str, make: Callable[[], tw.Loader]) -> None:
    """From a new loader to its first batch. It has no workers, so neither side reads ahead."""

    def state_at(step: int) -> dict:
        saved = make()
        saved.skip(step)
        state = saved.state_dict()
        np.testing.assert_equal(first_batch(state), make().batch_at(step))
        return state

    def first_batch(state: dict) -> dict:
        with make() as loader:
            loader.load_state_dict(state)
            return next(iter(loader))

    states = [state_at(step) for step in (0, len(make()) - 2)]
    start, end = race(*(partial(first_batch, state) for state in states), rounds=41)
    note = f"{end * 1000:.1f} ms"
    report(f"resuming {what} at an epoch's end, against its start", start / end, note=note)


def against_peers(scratch: Path, ds: tw.Dataset, rows: tw.Ragged) -> None:
    if missing := [name for name in PEERS if not find_spec(name)]:
        print(f"  (no peers without {', '.join(missing)}: use `make bench ONLY=sampling`)")
        return
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HOME=str(scratch / "hf"))
    from benchmarks.sampling_peers import Grain, HuggingFace

    grain, hub, size = Grain(rows), HuggingFace(rows, scratch), mean_rows(ds)
    for whole, what in ((False, "cut packs"), (True, "whole packs")):
        by_grain = partial(grain.packed, WIDTH, PACKED_ROWS, whole)
        side_by_side(what, partial(packed, ds, whole), {"Grain": by_grain}, rows, whole)
        ours = partial(packed, ds, whole, segments=whole)
        by_trl = partial(hub.packed, WIDTH, PACKED_ROWS, whole)
        makers = {"TRL, collated by hand": by_trl}
        if not whole:
            what = "cut tokens alone"
            makers["TRL and DataLoader"] = partial(hub.stacked, WIDTH, PACKED_ROWS)
        side_by_side(what, ours, makers, rows, whole, rounds=7)
        own, theirs = race(*(lambda make=make: drain(make()) for make in (ours, by_trl)), rounds=3)
        report(f"{what}: packing and one epoch, against TRL", theirs / own)
    makers = {
        "Grain": partial(grain.bucketed, size),
        "Transformers": partial(hub.bucketed, size, by_hand=False),
        "Transformers, collated by hand": partial(hub.bucketed, size, by_hand=True),
    }
    side_by_side("buckets", partial(bucketed, ds), makers, rows, True)


def side_by_side(
    what: str,
    ours: Callable[[], Batches],
    peers: dict[str, Callable[[], Batches]],
    rows: tw.Ragged,
    whole: bool,
    rounds: int = 3,
) -> None:
    """Whatever a library does once, such as TRL's packing, is not timed."""
    loaders = [make() for make in (ours, *peers.values())]
    _, *shares = (checked_share(loader, rows, whole) for loader in loaders)
    own, *times = race(*(partial(drain, each) for each in loaders), rounds=rounds, warm_up=False)
    rate = f"{len(rows.values) / own / 1e6:.0f} million tokens/s"
    for name, time, share in zip(peers, times, shares, strict=True):
        report(f"{what}, against {name}", time / own, note=f"{rate}; theirs {share:.2%} real")


def run(scratch: Path) -> None:
    arrays = small_rows()
    arrays["label"] = unequal_classes(len(arrays["label"])).astype(np.uint16)
    balancing("small rows", tw.dataset(write_database(scratch / "small.tw", arrays)), epochs=5)
    rows = documents(DOCUMENTS)
    labelled = write_documents(scratch / "documents.tw", rows)
    balancing("documents", labelled, epochs=1)
    ds = labelled.keep("input_ids")
    waste(ds, rows)

    halves = ds.split({"a": 0.5, "b": 0.5})
    packs = {name: half.pack("input_ids", WIDTH, whole=True) for name, half in halves.items()}
    mixed = tw.mix(packs, {0: {"a": 4, "b": 1}, 1000: {"a": 1, "b": 1}})
    dense = labelled.pad(length=2048)
    balanced, sampled = dense.balance("label"), dense.sample("label")
    padded, by_length = ds.pad(), tw.ByLength("input_ids", budget=BUDGET)
    alone = {"shuffle": True, "workers": 0}
    resuming("balance", lambda: tw.Loader(balanced, PACKED_ROWS, **alone))
    resuming("sample", lambda: tw.Loader(sampled, PACKED_ROWS, **alone))
    resuming("a scheduled mix", lambda: tw.Loader(mixed, PACKED_ROWS, **alone))
    resuming("ByLength", lambda: tw.Loader(padded, by_length, **alone))
    against_peers(scratch, ds, rows)
