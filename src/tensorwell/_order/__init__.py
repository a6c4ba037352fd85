"""The order of rows, as pure arithmetic on seeds and positions.

Whatever changes an order here must raise `ALGORITHM`, which saved states carry.
"""

from tensorwell._order.blocks import BlockShuffle

ALGORITHM = 1

__all__ = ["ALGORITHM", "BlockShuffle"]
