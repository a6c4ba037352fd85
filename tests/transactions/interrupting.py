"""Raises KeyboardInterrupt at a chosen moment in the given files."""

import sys
from itertools import count


def interrupted(action, moment, files):
    """The interrupt, if the action lasts that long. Python handles signals around calls."""
    moments = count()

    def profile(frame, event, argument):
        counts = event in ("call", "c_return") and files.search(frame.f_code.co_filename)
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
