"""A codec, a field of the log and a batch plan each take one addition, as the manual says."""

import subprocess
import sys

import numpy as np
import pytest

import tensorwell as tw
from tensorwell._order.plans import BatchPlan, Cursor, Run

NEW_CODEC = """
import sys, zlib, numpy as np, tensorwell as tw
from tensorwell._layout.codecs import CODECS, Codec, Coder
encode, decode = lambda chunk: b"z" + zlib.compress(chunk), lambda f, size: zlib.decompress(f[1:])
CODECS["zlib"] = Codec(Coder(ord("z"), encode, decode, feature="zlib"))
db = tw.open(sys.argv[1], mode="a")
db.create_tensor("x", data=np.arange(10**5), codec="zlib")
for number in range(25):
    db.attrs["later"] = number
again = tw.open(sys.argv[1])["x"]
assert again.stored_bytes < 400_000 and (again[:] == np.arange(10**5)).all()
"""


def test_a_release_without_a_codec_refuses_a_database_that_uses_it(tmp_path):
    subprocess.run([sys.executable, "-c", NEW_CODEC, tmp_path / "db"], check=True)
    with pytest.raises(tw.FormatError, match=r"uses \['zlib'\].*upgrade"):
        tw.open(tmp_path / "db")


class Growing(BatchPlan):
    """Batches of 1, 2, 3 and 4 rows."""

    EDGES = np.array([0, 1, 3, 6, 10])

    def steps(self, start):
        return int((start.position < self.EDGES).sum())

    def after(self, start, steps):
        epochs, step = divmod(4 - self.steps(start) + steps, 4)
        return Cursor(start.epoch + epochs, int(self.EDGES[step]))

    def settled(self, task):
        edges = self.EDGES[task.start.position <= self.EDGES][: task.steps + 1]
        run = Run(np.arange(edges[0], edges[-1]), edges - edges[0])
        return task._replace(runs=[run], step_positions=edges[:-1].tolist())


@pytest.mark.parametrize("mapped", [False, True])
def test_a_plan_alone_decides_the_batches(monkeypatch, mapped):
    monkeypatch.setattr("tensorwell._loader.job.BatchPlan", Growing)
    ds = tw.dataset({"n": np.arange(10), "r": [[n] * (n % 3) for n in range(10)]})
    loader = tw.Loader(ds.map(lambda batch: batch) if mapped else ds, 4, workers=1)
    for _ in range(3):
        batches = list(loader)
        assert [b["n"].tolist() for b in batches] == [[0], [1, 2], [3, 4, 5], [6, 7, 8, 9]]
        assert [len(b["r"]) for b in batches] == [1, 2, 3, 4]
    assert len(loader) == 4 and loader.stats()["rows"] == 30
