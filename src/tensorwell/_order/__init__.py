"""The order of rows, as pure arithmetic on seeds and positions.

The order that a seed gives is promised, so nothing here may change one. A new algorithm would come
beside this one, under another `ALGORITHM`, which saved states carry.
"""

from tensorwell._order.blocks import BlockShuffle

ALGORITHM = 1

__all__ = ["ALGORITHM", "BlockShuffle"]
