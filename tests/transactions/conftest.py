import pytest


@pytest.fixture
def location(tmp_path):
    """Where there is no database yet. Other processes can pass it to `tw.open`."""
    return str(tmp_path / "test.tw")
