"""Fixtures to import into a conftest.py."""

import shutil

import pytest

from tests.services.minio import Minio, environment, foreign_variables
from tests.services.proxy import FaultProxy


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    with Minio(folder) as server:
        yield server
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def url(minio, monkeypatch, tmp_path):
    """An empty place on MinIO, which this process and its children reach with no options."""
    for name in foreign_variables():
        monkeypatch.delenv(name)
    for name, value in environment(minio.endpoint, tmp_path / "cache").items():
        monkeypatch.setenv(name, value)
    return minio.new_url()


@pytest.fixture
def proxy(minio, url, monkeypatch):
    """A `FaultProxy` that every request for `url` passes through."""
    with FaultProxy(minio.port) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.endpoint())
        yield running
