"""`results.json`: for each scale and workload, the rows and each contender's cell of figures."""

import json
import os
import platform
import re
from pathlib import Path

import psutil

from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.report import chart, table
from benchmarks.peers.runner.processes import without_network
from benchmarks.peers.workloads import Workload


def _machine() -> dict:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": named[1] if named else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "without_network": bool(without_network()),
    }


def load(folder: Path) -> dict:
    path = folder / "results.json"
    return json.loads(path.read_text()) if path.exists() else {"scales": {}}


def _short(text: str) -> float:
    return float(f"{float(text):.4g}")


def save(folder: Path, workload: Workload, scale: float, result: dict) -> None:
    """Replaces the workload's whole part, as ratios hold only among those who took turns."""
    results = load(folder) | {"machine": _machine()}
    rounded = json.loads(json.dumps(result), parse_float=_short)
    results["scales"].setdefault(f"{scale:g}", {})[workload.name] = rounded
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n")


def summary(result: dict) -> str:
    lines = []
    for name, cell in result["cells"].items():
        if "failed" in cell:
            lines.append(f"  {CONTENDERS[name].title:<47}FAILED: {cell['failed']}")
        elif "rows_per_second" in cell:
            ratio = f"Tensorwell is {cell['ratio']:.2f}x" if "ratio" in cell else ""
            lines.append(
                f"  {CONTENDERS[name].title:<47}{cell['rows_per_second']:>12,.0f} rows/s  "
                + ratio * (name != "tensorwell")
            )
    return "\n".join(lines)


def render(folder: Path) -> None:
    results = load(folder)
    results["scales"] = dict(sorted(results["scales"].items(), key=lambda pair: float(pair[0])))
    (folder / "results.md").write_text(table.page(results))
    chart.headline(results, folder / "headline.svg")
    chart.every_workload(results, folder / "workloads.svg")
