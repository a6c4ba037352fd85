"""Which devices and processes hold which rows of a batch."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorwell._dataset.structure import FieldKey, flatten, label
from tensorwell._frameworks.devices import device_count
from tensorwell._frameworks.ranks import Peers
from tensorwell._model.field import Field
from tensorwell._util.arrays import Array
from tensorwell._util.extras import require
from tensorwell.errors import SchemaError

jax = require("jax", "jax", "tensorwell.jax")


class DeviceLayout:
    """`pieces` is how many equal parts this process's batch must divide into.

    Processes whose devices hold the same rows, as under model parallelism, are one rank.
    """

    def __init__(self, sharding: Any, devices: Any, schema: Mapping[FieldKey, Field]) -> None:
        if sharding is not None and devices is not None:
            raise SchemaError("Both sharding and devices were given; give one of them.")
        self.stacked = None if devices is None else device_count(devices)
        self.pieces = self.stacked or 1
        self.rank, self.ranks = jax.process_index(), jax.process_count()
        self.is_global = False
        # For the fields that have no sharding of their own, such as a mask.
        self._default = None if devices is None else _over(devices)
        self._by_key: dict[FieldKey, Any] = {}
        if sharding is not None:
            self._adopt(sharding, {k: f for k, f in schema.items() if f.dtype.kind != "O"})

    def _adopt(self, sharding: Any, schema: Mapping[FieldKey, Field]) -> None:
        sharding = tuple(sharding) if isinstance(sharding, list) else sharding
        given = flatten(sharding) if isinstance(sharding, Mapping | tuple) else None
        if given is not None and (absent := [key for key in schema if key not in given]):
            raise SchemaError(
                f"sharding has no entry for {label(absent[0])}; give one sharding for all fields, "
                "or one for each, nested as a batch is."
            )
        self._by_key = {key: _checked(sharding if given is None else given[key]) for key in schema}
        places = set()
        for key, own in self._by_key.items():
            holdings = _holdings(own, key, schema[key])
            mine = holdings[jax.process_index()]
            self.pieces = int(np.lcm(self.pieces, len(mine)))
            if not own.is_fully_addressable:
                parts = sorted({tuple(sorted(starts)) for starts in holdings.values()})
                places.add((parts.index(tuple(sorted(mine))), len(parts)))
                if schema[key].sparse:
                    raise SchemaError(
                        f"The field {label(key)} is sparse, so its size differs among processes; "
                        "make it dense in a map, or shard it over this process's devices."
                    )
        if len(places) > 1:
            raise SchemaError(
                "The shardings divide rows among the processes in different ways; give every "
                "field the same first axis."
            )
        if places:
            self.is_global = True
            self.rank, self.ranks = places.pop()
        if self._by_key:
            self._default = _along_rows(next(iter(self._by_key.values())))

    @property
    def divided(self) -> bool:
        return self._default is not None or self.stacked is not None

    def check_shapes(self, schema: Mapping[FieldKey, Field], batch_size: int) -> None:
        for key, sharding in self._by_key.items():
            rows = batch_size * (1 if sharding.is_fully_addressable else self.ranks)
            sizes = (sharding.num_devices if size is None else size for size in schema[key].shape)
            try:
                sharding.shard_shape((rows, *sizes))
            except ValueError:
                raise SchemaError(
                    f"The rows of {label(key)} have the shape {schema[key].shape}, which "
                    f"{sharding} does not divide; shard fewer axes, or pad them in a map."
                ) from None

    def put(self, arrays: list[Array], key: FieldKey) -> list[Any]:
        """Starts to copy batches of one field, and returns without waiting."""
        sharding = self._by_key.get(key, self._default)
        if sharding is None or sharding.is_fully_addressable:
            return list(jax.device_put(arrays, sharding))
        return [
            jax.make_array_from_process_local_data(
                sharding, array, (len(array) * self.ranks, *array.shape[1:])
            )
            for array in arrays
        ]

    def peers(self) -> Peers | None:
        return Peers(self.rank, self.ranks, _gather) if jax.process_count() > 1 else None


def _checked(sharding: Any) -> Any:
    if isinstance(sharding, jax.Device):
        return jax.sharding.SingleDeviceSharding(sharding)
    if not isinstance(sharding, jax.sharding.Sharding):
        raise SchemaError(
            f"sharding is {sharding!r}; give a device, or a jax.sharding.Sharding such as "
            'NamedSharding(mesh, PartitionSpec("data")).'
        )
    return sharding


def _along_rows(sharding: Any) -> Any:
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return sharding
    rows = jax.sharding.PartitionSpec(*tuple(sharding.spec)[:1])
    return jax.sharding.NamedSharding(sharding.mesh, rows)


def _holdings(sharding: Any, key: FieldKey, field: Field) -> dict[int, set[int]]:
    """For each process, where its devices' parts of the first axis start."""
    axes = 1 + len(field.shape)
    if len(getattr(sharding, "spec", ())) > axes:
        raise SchemaError(
            f"A batch of {label(key)} has {axes} axes, fewer than {sharding.spec} names; name only "
            "the first, or give a sharding for each field, nested as a batch is."
        )
    holdings = defaultdict(set)
    for device, index in sharding.devices_indices_map((sharding.num_devices,) * axes).items():
        holdings[device.process_index].add(index[0].start or 0)
    if jax.process_index() not in holdings:
        raise SchemaError(f"{sharding} has no device of this process; give one that has.")
    return holdings


def _over(devices: Any) -> Any:
    """A sharding that gives each device one index of the first axis, if there are enough."""
    local, count = jax.local_devices(), device_count(devices)
    listed = hasattr(devices, "__len__")
    if not listed and count > len(local):
        return None
    chosen = list(devices) if listed else local[:count]
    own = {d for d in chosen if getattr(d, "process_index", None) == jax.process_index()}
    if len(own) != count:
        raise SchemaError(
            f"devices is {devices!r}, which are not different devices of this process; give a "
            "count, or a list of different ones from jax.local_devices()."
        )
    mesh = jax.sharding.Mesh(np.array(chosen), ("devices",))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("devices"))


def _gather(value: Any) -> list[Any]:
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(value).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(longest), np.uint8)
    return [json.loads(row.tobytes()) for row in np.asarray(process_allgather(padded))]
