"""What is measured, on which data, and at which size."""

from dataclasses import dataclass
from typing import Literal

BATCH = 256
SPAN = 8
COMMITS = 200
COLUMNS = 20_000
IMAGE = (224, 224, 3)
SCALES = (1.0, 10.0)


@dataclass(frozen=True)
class Workload:
    name: str
    title: str
    kind: Literal["read", "cold", "bulk", "commits"]
    data: str
    base_rows: int
    about: str
    writers: int = 1

    def rows(self, scale: float) -> int:
        """The rows of the data; for commits, the rows of each commit."""
        return max(round(self.base_rows * scale), 1 if self.kind == "commits" else 2 * BATCH)


_WIDE = "768 `float32` and an `int64`"
WORKLOADS = {
    each.name: each
    for each in [
        Workload(
            "small", "Small rows", "read", "small", 60_000,
            "Fashion-MNIST's 28 x 28 `uint8` and a label",
        ),
        Workload("wide", "Wide rows", "read", "wide", 200_000, _WIDE),
        Workload(
            "jpeg", "JPEG images", "read", "jpeg", 2_560,
            "Photographs of 224 x 224 and a label, decoded to pixels",
        ),
        Workload(
            "ragged", "Ragged tokens", "read", "ragged", 50_000,
            "1 to 511 `int32` tokens, as flat values with their bounds",
        ),
        Workload(
            "sparse", "Sparse rows", "read", "sparse", 15_000,
            "20,000 `float32` columns, of which 250 to 750 are filled, as CSR",
        ),
        Workload(
            "windows", "Windows", "read", "series", 300_000,
            "Every run of 8 steps in a series of 16 `float32`; a window counts as a row",
        ),
        Workload(
            "cold", "A cold disk", "cold", "wide", 200_000,
            "Wide rows, with none of the files in the page cache at the start",
        ),
        Workload(
            "bulk", "Bulk writes", "bulk", "wide", 10_000,
            "Wide rows, from RAM into a new store, timed until they are durable",
        ),
        Workload(
            "commits-1", "Small commits, 1 process", "commits", "wide", 10,
            "Appends of wide rows, each durable before the next",
        ),
        Workload(
            "commits-8", "Small commits, 8 processes", "commits", "wide", 10,
            "The same, by eight processes at once into one store", writers=8,
        ),
    ]
}  # fmt: skip
