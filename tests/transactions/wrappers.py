"""Ways to call `work` in a transaction, other than a plain `with`."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace


@contextmanager
def wrapper(db):
    with db.transaction():
        yield


def _steps(db):
    with ExitStack() as stack:
        stack.enter_context(wrapper(db))
        yield


@contextmanager
def delegating_wrapper(db):
    yield from _steps(db)


class ByHand:
    def __init__(self, db):
        self.block = db.transaction()

    def begin(self):
        self.block.__enter__()

    def __enter__(self):
        self.begin()

    def __exit__(self, *error):
        return self.block.__exit__(*error)


class ByStack:
    def __init__(self, db):
        self.db = db

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.db.transaction())
            self.stack = stack.pop_all()

    def __exit__(self, *error):
        return self.stack.__exit__(*error)


def in_a_wrapper(db, work):
    with wrapper(db):
        work()


def in_layers_of_wrappers(db, work):
    with (
        delegating_wrapper(db),
        wrapper(db),
    ):
        return work()


def in_a_class(db, work):
    with ByHand(db):
        work()


def in_a_class_with_a_stack(db, work):
    with ByStack(db):
        work()


def under_a_decorator(db, work):
    wrapper(db)(work)()


def on_a_stack(db, work):
    with ExitStack() as stack:
        stack.enter_context(db.transaction())
        work()


def on_a_stack_that_a_function_fills(db, work):
    def fill(resources):
        resources.enter_context(wrapper(db))

    with ExitStack() as stack:
        fill(stack)
        work()


def on_an_attribute(db, work):
    job = SimpleNamespace(stack=ExitStack())
    with job.stack:
        job.stack.enter_context(db.transaction())
        work()


def on_a_stack_in_a_try(db, work):
    stack = ExitStack()
    try:
        stack.enter_context(db.transaction())
        work()
    except BaseException as error:
        stack.__exit__(type(error), error, None)
        raise
    stack.close()


IN_A_WITH = [
    in_a_wrapper,
    in_layers_of_wrappers,
    in_a_class,
    in_a_class_with_a_stack,
    under_a_decorator,
    on_a_stack,
    on_a_stack_that_a_function_fills,
]
WRAPPED = [*IN_A_WITH, on_an_attribute, on_a_stack_in_a_try]
