import re
import subprocess
import sys

import numpy as np
import pytest

import tensorwell as tw
from tests.frameworks.support import EXAMPLES, torchrun
from tests.test_docs import ROOT, program_of


def test_the_manual(url, tmp_path):
    program = program_of(ROOT / "docs/guides/scale/s3.md").replace("s3://my-bucket", url)
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert len(tw.open(f"{url}/atlas")["label"]) == 1000


@pytest.mark.release
def test_two_ranks_train_while_another_process_appends(url):
    example = EXAMPLES / "train_from_s3.py"
    subprocess.run([sys.executable, example, "create", url], check=True)
    with subprocess.Popen([sys.executable, example, "append", url]) as collector:
        try:
            output = torchrun(2, example, "train", url)
            assert collector.wait(60) == 0
        finally:
            collector.kill()
    db = tw.open(url)
    first, second = (
        re.findall(rf"rank {rank}, epoch \d: (\d+) rows of version (\d+)", output) for rank in "01"
    )
    assert first == second and len(first) == 4
    for rows, version in first:
        assert int(rows) == len(db.at(int(version))["y"]) > 2000
    np.testing.assert_allclose(db.attrs["weights"], [2, -1, 0.5], atol=0.01)
