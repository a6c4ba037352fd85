"""A catalog of the test's own, small original files, and a server for them on loopback."""

import dataclasses
import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from tensorwell import catalog


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """No entry keeps its publisher's address, so no test can reach one."""
    entries = {name: dataclasses.replace(e, url=None) for name, e in catalog._entries.items()}
    monkeypatch.setattr(catalog, "_entries", entries)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def write_idx(path, array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    path.write_bytes(gzip.compress(header + array.astype(np.uint8).tobytes()))


def write_mnist(folder, train=50, test=21):
    """Every pixel of a row holds the row's number."""
    folder.mkdir()
    for prefix, count in {"train": train, "t10k": test}.items():
        images = np.arange(count).repeat(28 * 28).reshape(count, 28, 28)
        write_idx(folder / f"{prefix}-images-idx3-ubyte.gz", images)
        write_idx(folder / f"{prefix}-labels-idx1-ubyte.gz", np.arange(count) % 10)
    return folder


@pytest.fixture
def files(tmp_path):
    return write_mnist(tmp_path / "files")


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        if not self.server.before_reply(self):
            super().do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(files):
    """Serves `files`. A test's `before_reply` may answer instead, and then returns True."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=files)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/"
        server.requests, server.before_reply = [], lambda handler: False
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def publisher(server, files):
    """The server as the publisher of "mnist", with the checksums that its files have now."""
    sums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files.iterdir()}
    entries = catalog._entries
    entries["mnist"] = dataclasses.replace(entries["mnist"], url=server.url, files=sums)
    return server
