"""The ratios that Tensorwell aims for, and what was measured of them."""

from dataclasses import dataclass

from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.workloads import WORKLOADS


@dataclass(frozen=True)
class Target:
    """`against` names a contender, or is None for whichever peer is fastest."""

    workload: str
    against: str | None
    must: float
    goal: float
    ours: str = "tensorwell"

    def measured(self, results: dict) -> tuple[float, str] | None:
        """The ratio and the other contender's name, from the results at one scale."""
        cells = results.get(self.workload, {}).get("cells", {})
        other = self.against or fastest_peer(cells)
        if any("ratio" not in cells.get(name, {}) for name in (self.ours, other)):
            return None
        return cells[other]["ratio"] / cells[self.ours]["ratio"], other

    def verdict(self, ratio: float) -> str:
        return "goal met" if ratio >= self.goal else "met" if ratio >= self.must else "**missed**"


TARGETS = [
    Target("small", "limit", 0.8, 1.0),
    Target("wide", "limit", 1.0, 1.5),
    Target("small", "torch-batchsampler", 4, 7, ours="tensorwell-torch"),
    Target("small", "torch-usual", 4, 7, ours="tensorwell-torch"),
    Target("small", "datasets", 10, 15),
    Target("small", "lance", 50, 80),
    Target("small", "lance-usual", 50, 80),
    *(Target(name, None, 1, 2) for name in WORKLOADS if name != "small"),
]


def fastest_peer(cells: dict, alike: bool = False) -> str | None:
    """With `alike`, of those that read from files and shuffle exactly, or commit atomically."""

    def counts(name: str, cell: dict) -> bool:
        promises = cell.get("exact", cell.get("atomic")) and not cell.get("in_ram")
        return CONTENDERS[name].role == "peer" and "ratio" in cell and (promises or not alike)

    peers = [name for name, cell in cells.items() if counts(name, cell)]
    return min(peers, key=lambda name: cells[name]["ratio"], default=None)
