"""Runs the `checks_*.py` files on one cluster, cut off from the network, and what needs none.

To run some: python -m tests.ray_cluster.isolation python -m pytest tests/ray_cluster/checks_data.py
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.ray_cluster.isolation import run_isolated

CHECKS = sorted(Path(__file__).parent.glob("checks_*.py"))
SLOW = ("checks_data", "checks_examples", "checks_s3")


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "checks",
    [
        pytest.param([path for path in CHECKS if path.stem not in SLOW], id="loader and ingest"),
        pytest.param(
            [path for path in CHECKS if path.stem in SLOW], id="the rest", marks=pytest.mark.release
        ),
    ],
)
def test_on_a_cluster_of_two_nodes(tmp_path, checks):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *checks]
    # Not a pipe, which would stay open for as long as any of Ray's processes did.
    with (tmp_path / "output").open("w+") as output:
        done = run_isolated(
            [*command, f"--basetemp={tmp_path / 'checks'}"],
            stdout=output,
            stderr=subprocess.STDOUT,
            timeout=840,
        )
        output.seek(0)
        assert done.returncode == 0, output.read()


def test_nothing_starts_ray_unasked(tmp_path):
    program = f"""
import sys
import numpy as np, pytest, tensorwell as tw, tensorwell.ray
assert "ray" not in sys.modules

db, rows = tw.open({str(tmp_path / "db.tw")!r}, mode="a"), tw.dataset({{"x": np.arange(9)}})
for call in (
    lambda: tw.Loader(rows, 3, executor="ray"),
    lambda: tensorwell.ray.dataset(rows),
    lambda: tensorwell.ray.ingest(db, []),
):
    with pytest.raises(tw.StateError, match="not connected to one; call ray.init"):
        call()
    assert not sys.modules["ray"].is_initialized()

sys.modules["ray"] = None
with pytest.raises(tw.MissingExtraError, match=r"tensorwell\\[ray\\]"):
    tw.Loader(rows, 3, executor="ray")
"""
    done = run_isolated([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
