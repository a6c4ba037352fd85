"""Ctrl-C at each moment of a write leaves a sound database, and handles that still commit."""

import re
import sys
from functools import partial
from itertools import count

import pytest

from tests.transactions.simulated import SimulatedStore

COMMITTING = re.compile(r"contextlib|handles/(scope|blocks)|commit/(transaction|log)|writer")


def interrupted(action, moment):
    """The interrupt, if the action lasts that long. Python handles signals around calls."""
    moments = count()

    def profile(frame, event, argument):
        counts = event in ("call", "c_return") and COMMITTING.search(frame.f_code.co_filename)
        if counts and next(moments) == moment:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return next(moments) > moment or None


# Python reports and drops an interrupt that lands in the clean-up of a generator.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_write_is_whole_or_absent_and_later_ones_commit():
    original = SimulatedStore()
    original.open().create_tensor("x", data=[1, 2])
    seen = set()
    for moment in count():
        store = SimulatedStore(original.files)
        db = store.open()
        tensor = db["x"]
        # A notebook keeps the traceback, and so every generator that was under way.
        kept = interrupted(partial(tensor.__setitem__, ..., 7), moment)
        if kept is None:
            break
        db.attrs["later"] = True
        other = store.open()
        assert "later" in other.attrs, moment
        seen.add(tuple(other["x"][:].tolist()))
    assert seen == {(1, 2), (7, 7)}
