"""A loader as a `tf.data.Dataset`."""

from typing import Any

from tensorwell._frameworks.ranks import RankedLoader
from tensorwell._frameworks.tensorflow.feed import Feed
from tensorwell._frameworks.tensorflow.fields import tf
from tensorwell._loader import Loader
from tensorwell.errors import SchemaError

__all__ = ["dataset"]


def dataset(loader: Loader, *, repeat: bool = False) -> Any:
    """A loader's batches as a `tf.data.Dataset` with static dtypes, shapes and cardinality.

    The batch axis is static unless some batch may be short. Ragged fields become
    `tf.RaggedTensor`, sparse ones `tf.SparseTensor`, and times int64 in their unit. A null is an
    error. TensorFlow reads ahead, so save a place with `loader.state_dict(consumed=steps)`, and
    call this again after a `refresh` or a resume that changes the epoch's length.

    Args:
        loader: A plain `tw.Loader`. With several ranks, TensorFlow's own sharding is turned off.
        repeat: Whether an iteration goes on for ever, rather than for the loader's next epoch.
    """
    if not isinstance(loader, Loader) or isinstance(loader, RankedLoader):
        kind = f"{type(loader).__module__}.{type(loader).__name__}"
        raise SchemaError(
            f"tensorwell.tensorflow.dataset needs a tw.Loader, not a {kind}; make one with "
            "tw.Loader(dataset, batch_size)."
        )
    data = Feed(loader, repeat).dataset()
    if loader.world_size > 1:
        options = tf.data.Options()
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        data = data.with_options(options)
    return data
