"""Settings and fixtures for every test."""

import pytest
from hypothesis import HealthCheck, settings

import tensorwell as tw

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def db(tmp_path):
    with tw.open(tmp_path / "test.tw", mode="a") as database:
        yield database
