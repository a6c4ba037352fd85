"""The shuffle for data whose random rows are costly: blocks first, then rows within a buffer."""

from dataclasses import KW_ONLY, dataclass, fields

import numpy as np

from tensorwell._core.arguments import whole_number
from tensorwell._core.dtypes import Ints
from tensorwell._core.ranges import groups_of, offsets_of
from tensorwell._order.hashing import derive, word
from tensorwell._order.orders import Order
from tensorwell._order.permutation import permuted, permuted_each

_BLOCK_BYTES = 64 << 10
_BUFFER_BYTES = 128 << 20
_FEWEST_BLOCKS, _MOST_BLOCKS = 4, 128


@dataclass(frozen=True)
class BlockShuffle:
    """Shuffles blocks of neighbouring rows, then rows within a buffer of many blocks.

    Position `p` belongs to lane `p % lanes`, and lanes are equal runs of the shuffled blocks, so
    ranks read different bytes. `block_rows` defaults to the source's own blocks, `buffer_rows` (of
    each lane) to 4 to 128 blocks and about 128 MB, and `lanes` to the first run's world size.
    """

    buffer_rows: int | None = None
    _: KW_ONLY
    block_rows: int | None = None
    lanes: int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None:
                checked = whole_number(value, f"BlockShuffle's {field.name}", least=1)
                object.__setattr__(self, field.name, checked)


class BlockOrder(Order):
    """`blocks` is as `Source.blocks` gives it. `row_bytes` only sizes the defaults."""

    def __init__(
        self, size: int, key: bytes, spec: BlockShuffle, blocks: int | Ints | None, row_bytes: int
    ) -> None:
        self.size, self._key, self._lanes = size, key, spec.lanes or 1
        if spec.block_rows:
            blocks = spec.block_rows
        elif blocks is None:
            room = spec.buffer_rows or size
            blocks = max(1, min(_BLOCK_BYTES // row_bytes, room // _MOST_BLOCKS))
        self._blocks = blocks
        typical = blocks if isinstance(blocks, int) else -(-size // max(1, len(blocks) - 1)) or 1
        count = min(max(_BUFFER_BYTES // (typical * row_bytes), _FEWEST_BLOCKS), _MOST_BLOCKS)
        self.buffer_rows = spec.buffer_rows or count * typical
        self._latest: tuple[bytes, Ints, Ints] | None = None

    @property
    def reach(self) -> int:
        return self.buffer_rows * self._lanes

    def rows(self, turn: int, places: Ints) -> Ints:
        key = derive(self._key, turn)
        spots = self._through_buffers(places, derive(key, "buffers"))
        if isinstance(self._blocks, int):
            return _through_equal_blocks(spots, self.size, self._blocks, key)
        starts, shifts = self._arrangement(key)
        return spots + shifts[starts.searchsorted(spots, side="right") - 1]

    def _through_buffers(self, places: Ints, key: bytes) -> Ints:
        """Where each place lies in the shuffled blocks, laid end to end."""
        depth, lane = np.divmod(places, self._lanes)
        shortest, longer = divmod(self.size, self._lanes)
        within = depth % self.buffer_rows
        sizes = np.minimum(shortest + (lane < longer) - (depth - within), self.buffer_rows)
        starts: Ints = lane * shortest + np.minimum(lane, longer) + (depth - within)
        for size, where in groups_of(sizes):
            within[where] = permuted_each(within[where], size, key, starts[where])
        starts += within
        return starts

    def _arrangement(self, key: bytes) -> tuple[Ints, Ints]:
        """Where each of the uneven blocks starts once shuffled, and how far it has moved."""
        latest = self._latest
        if latest is None or latest[0] != key:
            edges = np.asarray(self._blocks)
            blocks = permuted(np.arange(len(edges) - 1), len(edges) - 1, key)
            starts = offsets_of(np.diff(edges)[blocks])[:-1]
            latest = self._latest = key, starts, edges[blocks] - starts
        return latest[1:]


def _through_equal_blocks(spots: Ints, size: int, block_rows: int, key: bytes) -> Ints:
    """Needs no table: the one short block is slipped in among the shuffled whole ones."""
    whole, rest = divmod(size, block_rows)
    if not whole:
        return spots
    slipped_at = int(word(derive(key, "short"))) % (whole + 1) * block_rows
    past = spots - slipped_at
    blocks, within = np.divmod(np.where(past >= rest, spots - rest, spots), block_rows)
    rows = permuted(np.minimum(blocks, whole - 1), whole, key) * block_rows + within
    return np.where((past >= 0) & (past < rest), whole * block_rows + past, rows)
