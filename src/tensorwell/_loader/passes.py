"""Where a pass begins, given how the one before it ended."""

from dataclasses import dataclass

from tensorwell._loader.iteration import Iteration
from tensorwell._order.plans import Cursor
from tensorwell.errors import StateError

# More looks in a row than this are a loop that trains on `next(iter(loader))`.
_MOST_LOOKS = 8
# A look through TensorFlow takes one batch more than it shows.
_LOOK_READ_AHEAD = 2


@dataclass(frozen=True)
class Pass:
    """`anchor` is where `start` would be, had no pass of its epoch been broken off.

    Nothing here asks another rank, since one rank may take a look that the others do not.
    """

    anchor: Cursor
    start: Cursor
    looks: int = 0
    excused: bool = False

    @classmethod
    def at(cls, cursor: Cursor) -> "Pass":
        return cls(cursor, cursor)

    def again(self, epoch: int) -> "Pass":
        """The pass over `epoch` from its start, or from where a state resumed it."""
        return Pass.at(self.anchor if epoch == self.anchor.epoch else Cursor(epoch))

    def check_moving(self) -> None:
        if self.looks > _MOST_LOOKS:
            raise StateError(
                f"This rank has taken just one batch from each of {self.looks} passes in a row, "
                "and each began with the same rows. Take the batches from one iterator, such as "
                "loader.repeat(), or call set_epoch before each pass."
            )

    def following(self, iteration: Iteration, shuffled: bool, has_peers: bool) -> "Pass":
        """What comes after this pass, if `iteration` goes no further."""
        cursor, handed = iteration.cursor(), iteration.handed
        if iteration.exhausted or iteration.replayed:
            return self.again(cursor.epoch)
        if not handed:
            return self
        # An epoch of one batch counts, as a look at it cannot be told from a whole pass.
        unfinished = cursor.epoch == self.start.epoch or (handed == 1 and self.start.position > 0)
        brief = handed <= (_LOOK_READ_AHEAD if iteration.read_ahead else 1)
        # Ranks count their own looks, so among several a count must never move one of them.
        if unfinished and brief and (self.looks < _MOST_LOOKS or (has_peers and shuffled)):
            return Pass(self.anchor, self.start, self.looks + 1, self.excused)
        if not shuffled:
            return self.again(cursor.epoch)
        looks = self.looks if brief else 0
        if not iteration.read_ahead or not cursor.position:
            return Pass(self.again(cursor.epoch).anchor, cursor, looks)
        # How far each rank has read ahead is chance, so they meet at the next epoch. But a look
        # through a deep prefetch reads as far as a short pass does, so the first is taken for one.
        if unfinished and not brief and not self.excused:
            return Pass(self.anchor, self.start, excused=True)
        later = Cursor(cursor.epoch + 1)
        return Pass(later, later, looks, excused=True)
