import warnings

import pytest

from tests.limits import set_limits
from tests.text.tables import Table


@pytest.fixture(autouse=True)
def _notes_must_be_expected():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


@pytest.fixture
def read(tmp_path):
    """Save text or bytes as a file, and read all of it."""

    def read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Table(path, **options)

    return read


@pytest.fixture
def tiny_blocks(monkeypatch):
    """Put a block boundary after nearly every row."""
    set_limits(monkeypatch, BLOCK_BYTES=16, _BYTES_PER_COLUMN=1, FEWEST_BYTES=0)
