"""The demo and the atlas example run, and give their right answers."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name):
    done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_trains_through_a_resume():
    output = output_of("demo.py")
    assert float(re.search(r"accuracy: ([\d.]+)%", output)[1]) > 93
    resumed, latest = re.search(r"version (\d+); the database is at version (\d+)", output).groups()
    assert int(resumed) < int(latest)
    assert "saw each of 1,437 rows once" in output and "rows a second" in output


def test_the_atlas_refuses_short_and_missing_values():
    output = output_of("cell_atlas.py")
    assert "differ in length" in output and "needs values for 'expression'" in output
    assert re.search(r"embedding +float32 +\(cells: 3000, 64\)", output)
