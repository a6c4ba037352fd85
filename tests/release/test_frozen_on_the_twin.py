"""The kernel is chosen at import, so the other one needs a process of its own."""

import pytest

from tests.kernel.test_builds import run

pytestmark = pytest.mark.release


def test_the_twin_reads_the_frozen_database_and_gives_the_frozen_orders():
    tests = ["tests/release/test_frozen_database.py", "tests/release/test_frozen_orders.py"]
    tests += ["tests/release/test_frozen_features.py"]
    run("-m", "pytest", "-q", *tests, TENSORWELL_KERNEL="numpy")
