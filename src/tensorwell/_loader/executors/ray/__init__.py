"""The executor for a Ray cluster, and the ways to reach its workers, which `_ray` shares."""

from tensorwell._loader.executors.ray.executor import RayExecutor

__all__ = ["RayExecutor"]
