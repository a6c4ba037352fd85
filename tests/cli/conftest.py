import json
import re
import runpy
import sys
from typing import NamedTuple

import pytest


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    @property
    def error(self):
        """The message of a command that failed as it should."""
        assert self.status == 1
        (line,) = self.err.splitlines()
        assert line.startswith("Error: ")
        assert "TENSORWELL_DEBUG" not in line
        return line

    @property
    def listed(self):
        """The commands and flags in the panels of a help text."""
        assert self.status == 0, self.err
        plain = re.sub(r"\x1b\[[\d;]*m", "", self.out)
        return set(re.findall(r"^[│|] ([a-z-][\w-]*) ", plain, re.MULTILINE))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tensorwell", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            runpy.run_module("tensorwell", run_name="__main__")
        return Outcome(ending.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def shop(run, tmp_path):
    """shop.tw, with the three rows of sales.csv."""
    (tmp_path / "sales.csv").write_text("id,city,price\n1,Oslo,2.5\n2,Lima,\n3,Bern,4\n")
    assert run("import", "sales.csv", "shop.tw").status == 0
    return "shop.tw"
