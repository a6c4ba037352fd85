"""Downloading, and ingesting once."""

import shutil
import subprocess
import sys
import threading

import pytest

import tensorwell as tw
from tensorwell import catalog
from tests.catalog.conftest import write_mnist
from tests.frameworks.support import run_together

LOAD = """
import sys
from tensorwell import catalog
data = catalog.load("mnist", batch_size=8, source=sys.argv[1], root=sys.argv[2])
print(sum(batch["mask"].sum() for batch in data.test))
"""
KILLED_WHILE_WRITING = """
import os, signal, sys
import tensorwell as tw
ingest = tw.Workspace.ingest
tw.Workspace.ingest = lambda *given: (ingest(*given), os.kill(os.getpid(), signal.SIGKILL))
"""


def train_rows(**options):
    return catalog.load("mnist", batch_size=8, **options).meta["num_train_examples"]


def folders(root):
    return sorted(path.name for path in root.iterdir() if path.is_dir())


@pytest.mark.filterwarnings("error")
def test_the_publisher_s_files_are_fetched_once_into_the_cache(publisher, tmp_path, capsys):
    assert train_rows() == train_rows() == 50
    assert len(publisher.requests) == 4
    assert folders(tmp_path / "cache/tensorwell/catalog") == ["mnist.tw"]
    shown = capsys.readouterr()
    assert "train-images-idx3-ubyte.gz" in shown.err
    assert not shown.out


def test_a_wrong_checksum_is_refused_and_nothing_kept(publisher, files, tmp_path):
    path = files / "t10k-labels-idx1-ubyte.gz"
    good = path.read_bytes()
    path.write_bytes(good + b"\0")
    with pytest.raises(tw.FormatError, match=r"t10k-labels.* checksum .*source="):
        train_rows(root=tmp_path / "root")
    assert not folders(tmp_path / "root")
    path.write_bytes(good)
    assert train_rows(root=tmp_path / "root") == 50


def cut_short(handler):
    handler.send_response(200)
    handler.send_header("Content-Length", "1000")
    handler.end_headers()
    return handler.wfile.write(b"some")


def refusal(code):
    return lambda handler: handler.send_error(code) or True


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        (cut_short, tw.StorageError, "ended after 4 of 1000 bytes"),
        (lambda handler: True, tw.StorageError, "could not be downloaded"),
        (refusal(503), tw.StorageError, "503"),
        (refusal(403), tw.StorageError, "403"),
        (refusal(404), tw.NotFoundError, "train-images-idx3-ubyte.gz does not exist"),
    ],
)
def test_a_failing_server_is_named_without_its_secret(server, reply, error, message):
    server.before_reply = reply
    with pytest.raises(error, match=message) as caught:
        train_rows(source=f"{server.url}?token=secret")
    assert server.requests[0] == "/train-images-idx3-ubyte.gz?token=secret"
    assert "secret" not in str(caught.value)


def test_a_broken_reply_is_fetched_again(publisher):
    publisher.before_reply = lambda handler: len(publisher.requests) == 2 and cut_short(handler)
    assert train_rows() == 50
    assert len(publisher.requests) == 5


@pytest.mark.filterwarnings("error")
def test_the_source_is_needed_only_once(publisher, files):
    assert train_rows(source=files) == 50
    shutil.rmtree(files)
    assert train_rows(source=files.as_uri()) == train_rows() == 50
    assert not publisher.requests


def test_other_files_never_pass_silently_for_the_dataset(publisher, files, tmp_path):
    others = write_mnist(tmp_path / "others", train=30)
    assert [train_rows(source=source) for source in (others, files, others)] == [30, 50, 30]
    with pytest.warns(UserWarning, match=r"came from .*others.*delete mnist\.tw"):
        assert train_rows() == 30


def test_bad_sources_and_roots(files, tmp_path):
    with pytest.raises(tw.NotFoundError, match="is no folder"):
        train_rows(source=tmp_path / "absent")
    for source in ("s3://bucket/mnist", "http://user:secret@127.0.0.1:1/", "http://[", 3):
        with pytest.raises(tw.SchemaError, match="source") as caught:
            train_rows(source=source)
        assert "secret" not in str(caught.value)
    (tmp_path / "file").touch()
    with pytest.raises(tw.StorageError, match="another root="):
        train_rows(source=files, root=tmp_path / "file")
    tw.open(tmp_path / "mnist.tw", "a").close()
    with pytest.raises(tw.SchemaError, match="not made by the catalog"):
        train_rows(source=files, root=tmp_path)


def test_processes_that_start_together_download_once(server, tmp_path):
    command = [sys.executable, "-c", LOAD, server.url, tmp_path / "root"]
    assert run_together([command] * 4) == ["21\n"] * 4
    assert len(server.requests) == 4
    assert folders(tmp_path / "root") == ["mnist.tw"]


def test_a_waiting_process_takes_over_from_killed_ones(server, tmp_path):
    root = tmp_path / "root"
    writer = subprocess.run([sys.executable, "-c", KILLED_WHILE_WRITING + LOAD, server.url, root])
    assert writer.returncode == -9
    assert "mnist.tw" not in folders(root)

    downloading, killed = threading.Event(), threading.Event()
    server.before_reply = lambda _: not killed.is_set() and (downloading.set() or killed.wait(60))
    command = [sys.executable, "-c", LOAD, server.url, root]
    with subprocess.Popen(command) as downloader:
        assert downloading.wait(60)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as waiter:
            downloader.kill()
            killed.set()
            assert waiter.communicate(timeout=120)[0] == "21\n"
    assert folders(root) == ["mnist.tw"]
    assert train_rows(source=server.url, root=root) == 50
