"""How the loader's threads share cores with the consumer."""

import os
import sys

import numpy as np
import pytest

import tensorwell as tw


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has this policy.")
@pytest.mark.parametrize("workers", [0, 2])
def test_only_the_loaders_threads_give_way(workers):
    own = os.sched_getscheduler(0)
    rows = tw.dataset({"x": np.arange(8)})
    policies = rows.map_rows(lambda row: {"policy": os.sched_getscheduler(0)})
    found = {int(row["policy"]) for row in tw.Loader(policies, None, workers=workers)}
    assert found == {os.SCHED_BATCH if workers and own == os.SCHED_OTHER else own}
    assert os.sched_getscheduler(0) == own
