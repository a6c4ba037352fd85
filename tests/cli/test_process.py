"""The command as a process: signals, pipes, terminals and locales."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import tensorwell as tw

COMMAND = [sys.executable, "-m", "tensorwell"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("database", ["shop.tw", "new.tw"])
def test_an_interrupted_import_loses_nothing(run, shop, database, number):
    os.mkfifo("slow.csv")
    with (
        subprocess.Popen([*COMMAND, "import", "slow.csv", database], stderr=subprocess.PIPE) as job,
        open("slow.csv", "w"),
    ):
        job.send_signal(number)
        try:
            complaint = job.communicate(timeout=10)[1].decode()
        except subprocess.TimeoutExpired:  # Python misses one that comes just before it blocks.
            job.send_signal(number)
            complaint = job.communicate()[1].decode()
    assert job.returncode == 128 + number
    assert complaint.startswith("Interrupted")
    assert len(complaint.splitlines()) == 1
    assert sorted(os.listdir()) == ["sales.csv", shop, "slow.csv"]
    assert tw.open(shop).version == 1


def test_a_terminal_gets_a_bar_and_tables_that_fit(run):
    names = [f"long_column_name_{n}" for n in range(9)]
    Path("wide.csv").write_text(",".join(names) + "\n" + ",".join("123456789") + "\n")

    def on_terminal(*arguments):
        ours, theirs = pty.openpty()
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "60", "NO_COLOR": "1"}
        with subprocess.Popen(
            [*COMMAND, *arguments], stdout=theirs, stderr=theirs, env=environment
        ):
            os.close(theirs)
            shown = b""
            with suppress(OSError):
                while more := os.read(ours, 4096):
                    shown += more
        os.close(ours)
        return shown.decode()

    assert "Importing" in on_terminal("import", "wide.csv", "w.tw")
    strips = [line for line in on_terminal("head", "w.tw").splitlines() if "long_column" in line]
    assert [line.count("long_column") for line in strips] == [2, 2, 2, 2, 1]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_is_quiet(shop, flags):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "head", shop, *flags], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert done.stderr == b""


def test_an_ascii_locale_and_the_base_install_are_enough(run):
    Path("t.csv").write_text("名前,n\nZoë,1\n")
    script = """
import runpy, sys
for name in "pandas pyarrow scipy PIL imagecodecs simplejpeg psutil h5py torch".split():
    sys.modules[name] = None
runpy.run_module("tensorwell", run_name="__main__")
"""
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for arguments in (["import", "t.csv", "t.tw"], ["info", "t.tw"], ["head", "t.tw"]):
        command = [sys.executable, "-c", script, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
    assert r"Zo\xeb" in done.stdout


def interrupted_on_import(module, *arguments):
    """Like an extension module, the hook turns whatever is raised inside it into an ImportError."""
    script = f"""
import signal, sys
from importlib.metadata import entry_points

class Hook:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except BaseException:
                raise ImportError("initialization failed")

sys.meta_path.insert(0, Hook())
entry_points(group="console_scripts")["tensorwell"].load()()
"""
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_ctrl_c_while_the_package_loads_is_silent():
    done = interrupted_on_import("numpy", "--version")
    assert (done.returncode, done.stderr) == (-signal.SIGINT, "")


@pytest.mark.parametrize("module", ["typer", "pyarrow"])
def test_ctrl_c_while_a_library_loads_is_no_error(shop, module):
    done = interrupted_on_import(module, "export", shop, "out.parquet")
    assert (done.returncode, len(done.stderr.splitlines())) == (130, 1)
    assert done.stderr.startswith("Interrupted")
