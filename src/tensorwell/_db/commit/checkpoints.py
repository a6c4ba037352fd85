"""Saved snapshots, which spare readers most of the log. The log can always rebuild them."""

import re
from collections.abc import Sequence
from contextlib import suppress

from xxhash import xxh3_128_hexdigest

from tensorwell._db.commit.frames import parsing, seal, unseal
from tensorwell._db.state.codec import LONG_TEXT, Decoder, Encoder
from tensorwell._db.state.snapshot import ROOT, Snapshot
from tensorwell._storage.store import Store
from tensorwell.errors import CorruptionError

INTERVAL = 20
FOLDER = "checkpoints"
PAGES = f"{FOLDER}/pages"
_HINT = f"{FOLDER}/latest"
_REMEDY = f"delete the folder '{FOLDER}' while nothing has the database open; the log rebuilds it"


def checkpoint_key(version: int) -> str:
    return f"{FOLDER}/{version:016d}"


def version_of(key: str) -> int | None:
    return int(found[1]) if (found := re.fullmatch(rf"{FOLDER}/([0-9]{{16}})", key)) else None


class Checkpoints:
    def __init__(self, store: Store, identity: str, writer_features: set[str]) -> None:
        self._store = store
        self._identity = identity
        self._writer_features = writer_features
        self._saved_pages: set[str] = set()

    def hint(self) -> int:
        """The version of a recent checkpoint, or 0."""
        data = self._store.read(_HINT)
        with suppress(CorruptionError), parsing(_HINT, self._store.location):
            return int(unseal(data or b"", self._identity, _HINT)["version"])
        return 0

    def load(self, version: int) -> Snapshot | None:
        """The checkpoint, or None if there is none at that version."""
        key = checkpoint_key(version)
        data = self._store.read(key)
        if data is None:
            return None
        with parsing(key, self._store.location, _REMEDY):
            document = unseal(data, self._identity, key)
            texts = document["texts"]
            pages = iter(self.read_pages([text["page"] for text in texts if type(text) is dict]))
            texts = [next(pages).decode() if type(text) is dict else text for text in texts]
            snapshot: Snapshot = Decoder(texts, self.read_pages).decode(document["snapshot"])
            if snapshot.version != version or ROOT not in snapshot.nodes:
                raise ValueError("it is not the state of its version")
            self._writer_features.update(document["writers"])
        return snapshot

    def nearest(self, version: int, floor: Snapshot) -> Snapshot:
        """The newest sound checkpoint up to `version`, or `floor` if that is newer."""
        for candidate in range(version - version % INTERVAL, floor.version, -INTERVAL):
            with suppress(CorruptionError):
                if snapshot := self.load(candidate):
                    return snapshot
        return floor

    def save(self, snapshot: Snapshot) -> None:
        encoder, key = Encoder(self._write_page), checkpoint_key(snapshot.version)
        state = encoder.encode(snapshot)
        texts = [
            {"page": self._write_page(text.encode())} if len(text) >= LONG_TEXT else text
            for text in encoder.texts
        ]
        self._store.create(key, seal({"texts": texts, "snapshot": state}, self._identity, key))
        self._store.replace(_HINT, seal({"version": snapshot.version}, self._identity, _HINT))

    def read_pages(self, names: Sequence[str]) -> list[bytes]:
        if not all(re.fullmatch("[0-9a-f]{32}", name) for name in map(str, names)):
            raise CorruptionError(
                f"A checkpoint of {self._store.location!r} is damaged; {_REMEDY}."
            )
        keys, pages = [f"{PAGES}/{name}" for name in names], []
        for name, key, data in zip(names, keys, self._store.read_many(keys), strict=True):
            with parsing(key, self._store.location, _REMEDY):
                if data is None or xxh3_128_hexdigest(data) != name:
                    raise ValueError("it is missing" if data is None else "it fails its checksum")
                pages.append(data)
        return pages

    def _write_page(self, data: bytes) -> str:
        name = xxh3_128_hexdigest(data)
        if name not in self._saved_pages:
            if not self._store.create(key := f"{PAGES}/{name}", data):
                self._store.sync([key])  # Its writer may not have got that far.
            self._saved_pages.add(name)
        return name
