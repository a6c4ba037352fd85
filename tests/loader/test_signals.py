"""A signal's handler runs on the consumer's thread, at any moment of the loader's own code."""

import sys
import threading
from contextlib import suppress
from itertools import count

import numpy as np
import pytest

import tensorwell as tw


def interrupt(_):
    raise KeyboardInterrupt


def consume(loader, handler, moment, outcomes):
    moments = count()

    def profile(frame, event, argument):
        caller = {"call": frame.f_back, "c_return": frame}.get(event)
        counts = caller and caller.f_code.co_name in ("_submit", "take")
        if counts and next(moments) == moment:
            handler(loader)

    with suppress(KeyboardInterrupt, tw.StateError):
        sys.setprofile(profile)
        list(loader)
    sys.setprofile(None)
    outcomes.append(next(moments) > moment)


@pytest.mark.parametrize("recipe", [lambda ds: ds, lambda ds: ds.map(dict)])
@pytest.mark.parametrize("handler", [interrupt, tw.Loader.close])
def test_a_pass_ends_and_leaves_no_thread(handler, recipe):
    ds, before = recipe(tw.dataset({"x": np.arange(40)})), set(threading.enumerate())
    for moment in count():
        loader, outcomes = tw.Loader(ds, 4, workers=2), []
        arguments = loader, handler, moment, outcomes
        consumer = threading.Thread(target=consume, args=arguments, daemon=True)
        consumer.start()
        consumer.join(20)
        assert outcomes and set(threading.enumerate()) <= before, moment
        if not outcomes[0]:
            break
    assert moment > 10
