"""Runs the Python examples of each page, top to bottom, as one program in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# These pages need a server, and run with the tests that start it.
NEED_SERVERS = {"s3.md", "ray.md"}


def program_of(page):
    return "\n".join(EXAMPLE.findall(page.read_text()))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if program_of(page) and page.name not in NEED_SERVERS],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(program_of(page))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
