"""What a commit and an opening ask of storage does not grow with the history."""

import pytest

from tensorwell._db.commit.checkpoints import INTERVAL
from tests.transactions.simulated import SimulatedStore
from tests.transactions.workers import create_table

COMMITS = 10_000
# Long enough to even out checkpoints and their pages.
WINDOW = 1000


def cost(store, action):
    calls, size = store.calls, store.bytes
    action()
    return store.calls - calls, store.bytes - size


@pytest.fixture(scope="module")
def history():
    """The files at 100 commits and at the end, and the cost of each commit."""
    store = SimulatedStore()
    db, costs = store.open(), []
    with db.transaction():
        db.create_dimension("rows")
        db.create_tensor("serial", "int64", ("rows",))
    for serial in range(COMMITS - 1):
        costs.append(cost(store, lambda n=serial: db.append("rows", {"serial": [n]}, key=n)))
        if serial == 98:
            early = dict(store.files)
    return early, store.files, costs


def test_a_late_commit_costs_what_an_early_one_does(history):
    *_, costs = history
    early = (len(costs) - 2) % INTERVAL + INTERVAL  # as far from a checkpoint
    assert costs[-2][0] == costs[early][0] and costs[-2][1] < 1.1 * costs[early][1]
    for part in (0, 1):
        early, late = (sum(c[part] for c in some) for some in (costs[:WINDOW], costs[-WINDOW:]))
        assert late < 1.2 * early


def test_opening_late_costs_what_opening_early_does(history):
    early, late = (cost(store, store.open) for store in map(SimulatedStore, history[:2]))
    assert late[0] == early[0] and late[1] < 3 * early[1] < 16_384


def test_opening_lists_nothing_even_without_the_hint(history):
    store = SimulatedStore({k: v for k, v in history[1].items() if k != "checkpoints/latest"})
    store.before["entries"] = pytest.fail
    assert store.open().version == COMMITS and store.calls < 150


def test_a_handle_that_fell_far_behind_skips_ahead(history):
    store = SimulatedStore(history[0])
    db = store.open()
    store.files = history[1]
    assert cost(store, lambda: db.version)[0] < 150 and len(db["serial"]) == COMMITS - 1


def test_any_version_opens_in_a_few_reads(history):
    store = SimulatedStore(history[1])
    db = store.open()
    assert cost(store, lambda: db.at(5019))[0] < 2 * INTERVAL
    assert db.at(5019)["serial"][-1] == 5017
    assert db.append("rows", {"serial": [0]}, key=1234) == range(1234, 1235)


def test_the_loser_of_a_race_writes_its_data_once():
    store = SimulatedStore()
    db, rival = create_table(store.open()), store.open()
    store.before["create"] = lambda: [
        rival.attrs.update(first=True),
        store.before.update(put=pytest.fail),
    ]
    db.create_tensor("x", data=[1, 2, 3])
    assert db.version == 3
