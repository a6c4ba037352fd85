import pytest

import tensorwell as tw
from tensorwell._db.commit import log, transaction
from tests.transactions.workers import create_table, rows_of


@pytest.fixture
def location(tmp_path):
    """Where there is no database yet. Other processes can pass it to `tw.open`."""
    return str(tmp_path / "test.tw")


@pytest.fixture
def table(location):
    """A database with the table of `workers`, holding the serials 0 to 5."""
    db = create_table(tw.open(location, mode="a"))
    db.append("rows", rows_of(range(6)))
    return db


@pytest.fixture
def rival(table, location):
    """Another opening of `table`, whose writes do not join its transactions."""
    return tw.open(location, mode="a")


@pytest.fixture
def no_pauses(monkeypatch):
    for module in (log, transaction):
        monkeypatch.setattr(module, "RESEND_PAUSES", [0] * len(log.RESEND_PAUSES))
