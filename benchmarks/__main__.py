"""Runs each `bench_<name>.py` in a process of its own, so that none warms or bloats another."""

import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

NAMES = sorted(path.stem[len("bench_") :] for path in Path(__file__).parent.glob("bench_*.py"))


def main(names: list[str]) -> None:
    if unknown := set(names) - set(NAMES):
        sys.exit(f"No benchmark is named {', '.join(unknown)}; choose from {', '.join(NAMES)}.")
    if len(names) != 1:
        command = [sys.executable, "-m", "benchmarks"]
        sys.exit(max(abs(subprocess.call([*command, name])) for name in names or NAMES))
    print(f"\n{names[0]}", flush=True)
    with tempfile.TemporaryDirectory(prefix="tensorwell-bench-") as scratch:
        import_module(f"benchmarks.bench_{names[0]}").run(Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:])
