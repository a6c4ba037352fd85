"""What a job's Lightning strategy or device mesh says about which ranks share the rows."""

import gc
from contextlib import suppress
from traceback import walk_stack
from typing import Any

from tensorwell._util.extras import require
from tensorwell.errors import SchemaError

dist = require("torch.distributed", "torch", "tensorwell.torch")

# Ranks that differ only along such an axis work on one batch together.
_MODEL_AXES = {
    *("tp", "pp", "cp", "sp", "mp", "tensor", "pipeline", "context", "sequence", "model"),
}
_TRAINERS = "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"


def lightning_place() -> tuple[int, int] | None:
    """The rank and size that the calling Trainer gives its samplers, and no other loader."""
    for frame, _ in walk_stack(None):
        if frame.f_code.co_name == "_run" and frame.f_globals.get("__name__") in _TRAINERS:
            with suppress(RuntimeError):  # The strategy has not made its mesh yet.
                if place := frame.f_locals["self"].distributed_sampler_kwargs:
                    return place["rank"], place["num_replicas"]
    return None


def data_groups() -> list[Any] | None:
    """This rank's group along each data axis, if a mesh over the whole job has a model axis."""
    if not _meshes():
        return None
    gc.collect()  # A mesh that has been dropped must not count on some ranks only.
    meshes = _meshes()
    if len({_place(mesh) for mesh in meshes}) > 1:
        axes = " and ".join(sorted(str(mesh.mesh_dim_names) for mesh in meshes))
        raise SchemaError(
            f"The job's device meshes, with the axes {axes}, disagree on which ranks share the "
            "rows; give the data-parallel ranks as group."
        )
    if not meshes:
        return None
    mesh = min(meshes, key=lambda mesh: mesh.mesh_dim_names)
    return [mesh.get_group(name) for name in mesh.mesh_dim_names if not _is_model_axis(name)]


def _meshes() -> list[Any]:
    # torch keeps no list of them, but every object refers to its class.
    kind = dist.device_mesh.DeviceMesh
    return [
        mesh
        for mesh in gc.get_referrers(kind)
        if type(mesh) is kind
        and any(map(_is_model_axis, getattr(mesh, "mesh_dim_names", None) or ()))
        and mesh.size() == dist.get_world_size()
    ]


def _is_model_axis(name: str) -> bool:
    return name.lower().removesuffix("_parallel") in _MODEL_AXES


def _place(mesh: Any) -> frozenset[int]:
    """The ranks that share an epoch with this one."""
    axes = zip(mesh.mesh_dim_names, mesh.get_coordinate(), strict=True)
    index = tuple(at if _is_model_axis(name) else slice(None) for name, at in axes)
    return frozenset(mesh.mesh[index].flatten().tolist())
