"""How a loader passes for a `DataLoader` that is already sharded, to Accelerate and Fabric only.

They take nothing else. Lightning's `Trainer`, though, would rebuild a real one around a sampler.
"""

import sys
from functools import cache
from types import FunctionType
from typing import Any

from tensorwell._frameworks.ranks import RankedLoader
from tensorwell._frameworks.torch.tensors import torch
from tensorwell._loader import Loader
from tensorwell.errors import StateError

_ACCELERATE = "accelerate.accelerator"
_METHODS = [
    name
    for name, member in vars(Loader).items()
    if isinstance(member, FunctionType) and not name.startswith("_")
]


def _caller(depth: int = 1) -> str:
    """The module whose code has called the caller, with both of Fabric's names as one."""
    name = str(sys._getframe(depth + 1).f_globals.get("__name__"))
    return name.replace("lightning_fabric.", "lightning.fabric.")


@cache
def _sharded_data_loader() -> type:
    data = torch.utils.data
    return type("Loader", (data.DataLoader, data.DistributedSampler), {})


class HostedLoader(RankedLoader):
    use_stateful_dataloader = True  # So Accelerate's checkpoints hold the state.
    batch_sampler = None  # Lightning expects it wherever there is a `sampler`.

    def _prepared_by(self, accelerator: Any) -> None:
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if (caller := _caller()) == "lightning.fabric.fabric":
            # Fabric's wrapper has only what it copies from here.
            vars(self).update({name: getattr(self, name) for name in _METHODS})
            vars(self).update(sampler=self, batch_size=self.batch_size, dataset=self.dataset)
        elif caller != _ACCELERATE:
            return type(self)
        return _sharded_data_loader()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` asks this, and then keeps the loader as it is."""
        if _caller() == _ACCELERATE:
            self._prepared_by(sys._getframe(1).f_locals["self"])
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    @property
    def sampler(self) -> Loader:
        """The loader itself: Lightning and DDP scripts call `loader.sampler.set_epoch(n)`."""
        if sys._getframe(1).f_code.co_name == "skip_first_batches":
            raise StateError(
                "A loader needs no skip_first_batches, as load_state has restored its place; "
                "leave the call out, or use loader.skip(steps) to go further."
            )
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass begin at the start of `epoch`, or where a loaded state resumed it."""
        # Fabric's wrapper counts its own passes from 0, even after a resume.
        if not (_caller().startswith("lightning") and _caller(2) == "lightning.fabric.wrappers"):
            super().set_epoch(epoch)

    def __getstate__(self) -> dict[str, Any]:
        for_fabric = {*_METHODS, "sampler", "batch_size", "dataset"}
        return {k: v for k, v in super().__getstate__().items() if k not in for_fabric}
