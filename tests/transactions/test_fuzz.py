"""Files that are wrong but pass their checksums give a Tensorwell error or some data."""

import json
import os
import random
from base64 import b64decode, b64encode
from contextlib import suppress
from datetime import timedelta

import pytest

import tensorwell as tw
from tensorwell._db.commit.checkpoints import checkpoint_key
from tensorwell._db.commit.frames import seal, unseal
from tensorwell._db.commit.log import record_key
from tensorwell._kernel import checksums
from tensorwell._layout.grid.segments import BLOCK
from tests.transactions.samples import full_sample, small_sample, tensors_of
from tests.transactions.simulated import SimulatedStore

SCALE = int(os.environ.get("TENSORWELL_FUZZ_SCALE", "1"))
"""Set it higher for a longer search."""
NUMBERS = [0, 1, 2, 7, -1, 255, 2**31, 2**32 + 1, 2**40, 2**60, 2**62, 2**63 - 1, -(2**63)]
STRANGERS = [
    None,
    True,
    1.5,
    2**70,
    "",
    "root",
    "string",
    "png",
    "x" * 32,
    [],
    [[]],
    {},
    {"map": {}},
]


def built(build):
    store = SimulatedStore()
    build(db := store.open())
    return store.files, db._scope.connection


@pytest.fixture(scope="module")
def full():
    return built(full_sample)


@pytest.fixture(scope="module")
def small():
    return built(small_sample)


def places(value):
    """Each container with each of its keys, all the way down."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutate_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    if rng.random() < 0.7 and len(data) >= 8:
        at = min(at, len(data) - 8) // 8 * 8
        old = int.from_bytes(data[at : at + 8], "little")
        new = rng.choice([*NUMBERS, old + 1, old - 1, old + 8, old * 2])
        data[at : at + 8] = (new % 2**64).to_bytes(8, "little")
    else:
        data[at] = rng.randrange(256)
    return bytes(data)


def mutate_document(document, rng):
    spots = list(places(document))
    holder, key = rng.choice(spots)
    old, kind = holder[key], rng.random()
    if key == "tail" and old and kind < 0.9:
        holder[key] = b64encode(mutate_bytes(b64decode(old), rng)).decode()
    elif kind < 0.1:
        del holder[key]
    elif kind < 0.25:
        holder[key] = rng.choice(STRANGERS)
    elif type(old) is int:
        holder[key] = rng.choice([*NUMBERS, old + 1, old - 1])
    else:
        # What belongs somewhere else is the hardest to tell from the truth.
        alike = [h[k] for h, k in spots if k == key or (kind < 0.5 and type(h[k]) is type(old))]
        holder[key] = json.loads(json.dumps(rng.choice(alike)))


def attempt(*steps):
    for step in steps:
        with suppress(tw.TensorwellError):
            step()


def use_tensor(tensor):
    # A huge length is no damage, and reading all of it would be no test.
    corner = tuple(slice(None) if size is None else slice(40) for size in tensor.shape)
    attempt(lambda: tensor[corner], lambda: dict(tensor.attrs), lambda: tensor.stored_bytes)
    if tensor.ndim == 1 and len(tensor) < 10**6:
        attempt(lambda: tensor[tensor == 7], lambda: tensor[tensor.isin([7, 14, 21])])


def use_everything(store):
    db = store.open()
    attempt(db.history, lambda: repr(db), lambda: dict(db.attrs))
    for tensor in tensors_of(db):
        use_tensor(tensor)
    attempt(lambda: db.delete("rows", slice(1)))
    if all(size is None or size < 10**4 for tensor in tensors_of(db) for size in tensor.shape):
        attempt(db.compact)
    attempt(lambda: db.gc(keep=timedelta(0)))
    attempt(db.verify)


def fuzz_document(files, identity, key, rounds):
    for seed in range(rounds * SCALE):
        document, rng = unseal(files[key], identity, key), random.Random(seed)
        mutate_document(document, rng)
        store = SimulatedStore(files | {key: seal(document, identity, key)}, mapped=seed % 2)
        try:
            attempt(lambda store=store: use_everything(store))
        except Exception as error:
            error.add_note(f"{key} with the seed {seed}")
            raise


def up_to(files, last):
    later = {record_key(version) for version in range(last + 1, 100)}
    later |= {checkpoint_key(version) for version in range(last + 1, 100)}
    return {k: v for k, v in files.items() if k not in later and k != "checkpoints/latest"}


def test_records(full, small):
    files, connection = small
    for version in range(1, 5):
        fuzz_document(files, connection.identity, record_key(version), 20)
    files, connection = full
    for version in range(5, 24):
        fuzz_document(up_to(files, version), connection.identity, record_key(version), 4)


def test_checkpoints_and_the_hint(full):
    files, connection = full
    newest = checkpoint_key(connection.log.checkpoints.hint())
    fuzz_document(files, connection.identity, newest, 30)
    fuzz_document(files, connection.identity, "checkpoints/latest", 5)


@pytest.mark.parametrize("payload", [b"", b"[]", b"null", b"[" * 10**5, b'{"readers":1}', b"\xff"])
def test_payloads_that_are_no_record(payload, small, monkeypatch):
    files, connection = small
    with monkeypatch.context() as patch:
        patch.setattr(json, "dumps", lambda *_, **__: payload.decode("latin-1"))
        data = seal({}, connection.identity, record_key(4))
    with pytest.raises(tw.CorruptionError, match=record_key(4)):
        SimulatedStore(files | {record_key(4): data}).open()


@pytest.mark.parametrize("mapped", [True, False])
def test_segments(small, mapped):
    files, connection = small
    snapshot, rng = connection.log.known, random.Random(mapped)
    for node in snapshot.tensors():
        for stream in list(node.streams()) * 3 * SCALE:
            data = files[stream.key]
            stored = mutate_bytes(data[stream.offset :][: stream.stored], rng)
            stored += checksums(stored, BLOCK, stream.seed)
            changed = {stream.key: data[: stream.offset] + stored + data[stream.end :]}
            db = SimulatedStore(files | changed, mapped=mapped).open()
            use_tensor(db[snapshot.path(node.uid)])
            if rng.random() < 0.1:
                attempt(db.compact)
