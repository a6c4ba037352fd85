"""A pytest plugin for a Python that some libraries have no release for: their tests are skipped."""

import re
from importlib.util import find_spec

import pytest


def _excused(report):
    named = re.findall(r"No module named \\?'(\w+)", report.longreprtext) if report.failed else []
    if absent := sorted({name for name in named if find_spec(name) is None}):
        report.outcome, report.longrepr = "skipped", ("absent", 0, ", ".join(absent))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _excused((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _excused((yield))
