"""The order of rows, as pure arithmetic on seeds and positions.

The order that a seed gives is promised, so nothing here may change one without a migration of saved
states, which name their algorithm.
"""

from tensorwell._order.blocks import BlockShuffle
from tensorwell._order.plans import ByKey, ByLength

__all__ = ["BlockShuffle", "ByKey", "ByLength"]
