"""States that the first release saved still resume, and seeds still decide what they did."""

import json
from itertools import islice

import pytest

import tensorwell as tw
from tests.release import runs
from tests.release.freeze import FROZEN
from tests.release.seeded import SEEDED

STATES = json.loads((FROZEN / "states.json").read_text())
DECIDED = json.loads((FROZEN / "seeded.json").read_text())


def defined(name, stored):
    """At the latest version, which is not the one that the state was saved at."""
    return runs.RUNS[name].define(tw.open(stored / "frozen.tw")["train"], stored / "files")


def test_all_that_is_defined_is_frozen():
    assert (list(STATES), list(DECIDED)) == (list(runs.RUNS), list(SEEDED))


@pytest.mark.filterwarnings("ignore:The last step has no row")
@pytest.mark.parametrize("name", STATES)
def test_a_saved_state_goes_on_with_the_same_rows(stored, name):
    run, dataset, saved = runs.RUNS[name], defined(name, stored), STATES[name]
    for rank, follows in enumerate(saved["follows"]):
        with runs.loader_for(run, dataset, rank, seed=0) as loader:
            loader.load_state_dict(saved["state"])
            assert runs.rows_to_come(loader.repeat()) == follows
    if run.elastic:
        with runs.loader_for(run, dataset, 0, world_size=1, batch_size=5) as loader:
            loader.load_state_dict(saved["state"])
            rows = [row for batch in islice(loader, 2) for row in runs.rows_of(batch)]
        assert rows == [row for step in zip(*saved["follows"], strict=False) for row in step][:10]


def test_no_state_names_a_path_or_a_class_of_the_implementation():
    text = json.dumps([saved["state"] for saved in STATES.values()])
    for leak in ("/tmp", "frozen.tw", "tensorwell._", "Source", "Chain", "np.", " at 0x"):
        assert leak not in text


def test_a_state_of_a_newer_order_is_refused(stored):
    state = STATES["exact"]["state"]
    with pytest.raises(tw.StateError, match="upgrade Tensorwell"):
        tw.Loader(defined("exact", stored), 4).load_state_dict(state | {"algorithm": 99})


@pytest.mark.parametrize("name", DECIDED)
def test_a_seed_decides_what_it_did(name):
    assert SEEDED[name]() == DECIDED[name]
