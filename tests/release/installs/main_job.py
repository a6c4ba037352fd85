"""The main job, on the installed Tensorwell: `python main_job.py KERNEL`, in a new folder."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np

import tensorwell as tw

WRITERS, COMMITS, ROWS = 3, 4, 100
TOTAL = WRITERS * COMMITS * ROWS


def images(ids):
    return ((ids[:, None, None] + np.arange(64).reshape(8, 8)) % 256).astype("uint8")


def append(writer):
    db = tw.open("job.tw", mode="a")
    for commit in range(COMMITS):
        ids = np.arange(ROWS) + (int(writer) * COMMITS + commit) * ROWS
        db.append("samples", {"id": ids, "image": images(ids), "label": ids % 10})


def make_loader():
    return tw.Loader(tw.dataset(tw.open("job.tw")), 64, shuffle=True, seed=1)


def checked_ids(batches):
    found = []
    for batch in batches:
        ids = batch["id"]
        assert (batch["image"] == images(ids)).all()
        assert (batch["label"] == np.where(ids % 10 == 7, 1, ids % 10)).all()
        found += ids.tolist()
    return found


def resume():
    loader = make_loader()
    loader.load_state_dict(json.loads(Path("state.json").read_text()))
    Path("rest.json").write_text(json.dumps(checked_ids(loader)))


def in_processes(*calls):
    commands = [[sys.executable, "-W", "ignore", __file__, *map(str, call)] for call in calls]
    running = [subprocess.Popen(command) for command in commands]
    assert [process.wait() for process in running] == [0] * len(calls)


def command(*arguments):
    program = Path(sys.executable).with_name("tensorwell")
    done = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def use_the_library():
    db = tw.open("job.tw", mode="a")
    db.create_dimension("samples")
    db.create_tensor("id", "int64", ("samples",))
    db.create_tensor("image", "uint8", ("samples", 8, 8), codec="zstd")
    db.create_tensor("label", "bfloat16", ("samples",))
    in_processes(*(("append", writer) for writer in range(WRITERS)))
    db["label"][db["label"] == 7] = 1

    epoch = checked_ids(make_loader())
    assert sorted(epoch) == list(range(TOTAL)) and epoch != db["id"][:].tolist()
    with make_loader() as loader:
        batches = iter(loader)
        seen = checked_ids(next(batches) for _ in range(5))
        Path("state.json").write_text(json.dumps(loader.state_dict()))
    append(WRITERS)
    in_processes(["resume"])
    assert seen + json.loads(Path("rest.json").read_text()) == epoch


def use_the_command():
    assert command("--version").split() == ["tensorwell", metadata.version("tensorwell")]
    assert "import" in command("--help")
    command("verify", "job.tw")
    Path("table.csv").write_text("x,name\n1,one\n2,two\n")
    command("import", "table.csv", "table.tw")
    assert "two" in command("head", "table.tw")
    command("export", "table.tw", "x.npy", "--field", "x")
    assert np.load("x.npy").tolist() == [1, 2]


def main(kernel):
    assert Path(tw.__file__).is_relative_to(sys.prefix), tw.__file__
    assert tw.kernel() == kernel
    use_the_library()
    use_the_command()


if __name__ == "__main__":
    if step := {"append": append, "resume": resume}.get(sys.argv[1]):
        step(*sys.argv[2:])
    else:
        main(sys.argv[1])
