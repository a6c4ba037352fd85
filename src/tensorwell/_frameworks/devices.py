"""The `devices` argument, and batches shaped as `[devices, batch / devices, ...]`."""

from collections.abc import Sized
from typing import Any

from tensorwell._util.arguments import whole_number
from tensorwell._util.arrays import Array
from tensorwell.errors import SchemaError


def device_count(devices: Any) -> int:
    listed = isinstance(devices, Sized) and not isinstance(devices, str)
    return whole_number(len(devices) if listed else devices, "The number of devices", least=1)


def check_divides(batch_size: int, pieces: int, name: str = "batch_size") -> None:
    if batch_size % pieces:
        raise SchemaError(
            f"{name} is {batch_size}, which {pieces} devices cannot share equally; give a multiple "
            f"of {pieces}."
        )


def by_device(array: Array, count: int) -> Array:
    return array.reshape(count, len(array) // count, *array.shape[1:])
