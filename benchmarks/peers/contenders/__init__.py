"""Who takes part. Each has a module here, which is imported only in its own environment.

A module gives:

- `VERSION`, and `SETTINGS`: for each workload or kind of workload, the fastest settings found by
  trying, or the reason why it cannot take part. `AT_TEN_TIMES` amends them for the larger size.
- `STORE`, a name for its files, and `LAYOUT`, the settings that change them.
- `FIELDS`: whether it writes blocks of fields, or else packed records.
- `describe(job)`; `write(job, pieces=None)`; and `stored(job)`, which reads all of that back.
- `reader(job)`, a function that starts an epoch, as a generator of batches; and `arrays(batch)`,
  if a batch is not a block already.
- For commits, `appender(job, durable)`, a function of a first row's number and the rows; and
  `ATOMIC` and `SYNCS`, if a commit is all or nothing, and if the library makes it durable itself.
"""

from dataclasses import dataclass, field
from typing import Literal

from benchmarks.peers.workloads import WORKLOADS


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    module: str
    environment: str | None = "peers"
    role: Literal["ours", "limit", "peer"] = "peer"
    only: tuple[str, ...] = ()
    settings: dict = field(default_factory=dict)


def _here(name: str, title: str, module: str = "", **options) -> Contender:
    return Contender(name, title, f"{__name__}.{module or name}", **options)


_WARM = tuple(name for name, workload in WORKLOADS.items() if workload.kind == "read")
CONTENDERS = {
    each.name: each
    for each in [
        _here("tensorwell", "Tensorwell", environment=None, role="ours"),
        _here(
            "tensorwell-torch", "Tensorwell, as torch tensors", "tensorwell_torch",
            environment=None, role="ours", only=("small",),
        ),
        _here(
            "tensorwell-first", "Tensorwell, a first epoch", "tensorwell",
            environment=None, role="ours", only=_WARM, settings={"reopen": True},
        ),
        _here("limit", "The limit", environment=None, role="limit"),
        _here("torch", "torch DataLoader, tuned"),
        _here(
            "torch-mapped", "torch DataLoader, mapped file", "torch",
            only=_WARM, settings={"in_ram": False},
        ),
        _here(
            "torch-batchsampler", "torch DataLoader, BatchSampler", "torch",
            only=("small",), settings={"batch_sampler": True, "batches": 1},
        ),
        _here(
            "torch-usual", "torch DataLoader, TensorDataset", "torch",
            only=("small",),
            settings={"batch_sampler": True, "batches": 1, "usual": True, "index_select": False},
        ),
        _here("datasets", "Hugging Face datasets"),
        _here("lance", "Lance"),
        _here(
            "lance-usual", "Lance, a batch a call", "lance",
            only=("small",), settings={"batches": 1, "threads": 2, "scheme": "file"},
        ),
        _here("tiledb", "TileDB"),
        _here("zarr", "Zarr"),
        _here("h5py", "h5py"),
        _here("grain", "Grain"),
        _here("litdata", "LitData"),
        _here("petastorm", "Petastorm", environment="petastorm"),
    ]
}  # fmt: skip
