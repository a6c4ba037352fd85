"""The tests that a local database passes, on MinIO."""

import pytest

from tests.transactions.test_contract import *  # noqa: F403


@pytest.fixture
def location(url):
    return url
