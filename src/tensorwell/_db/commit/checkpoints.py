"""Saved snapshots, which spare readers most of the log. The log can always rebuild them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from xxhash import xxh3_128_hexdigest

from tensorwell._db.commit.frames import checked, parsing, seal, unseal
from tensorwell._db.state.codec import LONG_TEXT, Decoder, Encoder
from tensorwell._db.state.snapshot import Snapshot
from tensorwell._db.state.validity import check_snapshot, require
from tensorwell._layout.grid.paged import Page
from tensorwell._storage.store import Store
from tensorwell.errors import CorruptionError

INTERVAL = 20
FOLDER = "checkpoints"
PAGES = f"{FOLDER}/pages"
_HINT = f"{FOLDER}/latest"
_PAGE_NAME = re.compile("[0-9a-f]{32}")
_REMEDY = f"delete the folder '{FOLDER}' while nothing has the database open; the log rebuilds it"


def checkpoint_key(version: int) -> str:
    return f"{FOLDER}/{version:016d}"


def version_of(key: str) -> int | None:
    return int(found[1]) if (found := re.fullmatch(rf"{FOLDER}/([0-9]{{16}})", key)) else None


def is_page_name(name: str) -> bool:
    return bool(_PAGE_NAME.fullmatch(name))


def _content(page: Page, data: bytes) -> bytes:
    if (xxh3_128_hexdigest(data), len(data)) != (page.name, page.size):
        raise ValueError("it fails its checksum")
    return data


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
            version = unseal(data or b"", self._identity, _HINT)["version"]
            require(type(version) is int and 0 <= version < 10**16, "a version has 16 digits")
            return int(version)
        return 0

    def load(self, version: int, pages: list[Page] | None = None) -> Snapshot | None:
        """The checkpoint, or None if there is none. The pages left to read are added to `pages`."""
        key = checkpoint_key(version)
        data = self._store.read(key)
        if data is None:
            return None
        with parsing(key, self._store.location, _REMEDY):
            document = unseal(data, self._identity, key)
            texts = document["texts"]
            paged = [Page(text["page"], text["size"]) for text in texts if type(text) is dict]
            found = iter(self.read_pages(paged) if paged else ())
            texts = [next(found).decode() if type(text) is dict else text for text in texts]
            decoder = Decoder(texts, self.read_pages)
            snapshot: Snapshot = decoder.decode(Snapshot, document["snapshot"])
            require(snapshot.version == version, "a checkpoint holds the state of its version")
            check_snapshot(snapshot)
            require(all(is_page_name(page.name) for page in decoder.pages), "a hash names a page")
            self._writer_features.update(document["writers"])
        if pages is not None:
            pages += decoder.pages
        return snapshot

    def load_if_sound(self, version: int) -> Snapshot | None:
        with suppress(CorruptionError):
            return self.load(version)
        return None

    def nearest(self, version: int, floor: Snapshot) -> Snapshot:
        """The newest sound checkpoint up to `version`, or `floor` if that is newer."""
        candidates = range(version - version % INTERVAL, floor.version, -INTERVAL)
        return next(filter(None, map(self.load_if_sound, candidates)), floor)

    def save(self, snapshot: Snapshot) -> None:
        encoder, key = Encoder(self._write_page), checkpoint_key(snapshot.version)
        state = encoder.encode(snapshot)
        texts = [
            {"page": self._write_page(text.encode()), "size": len(text.encode())}
            if len(text) >= LONG_TEXT
            else text
            for text in encoder.texts
        ]
        self._store.create(key, seal({"texts": texts, "snapshot": state}, self._identity, key))
        self._store.replace(_HINT, seal({"version": snapshot.version}, self._identity, _HINT))

    def read_pages(self, pages: Sequence[Page]) -> list[bytes]:
        require(all(is_page_name(page.name) for page in pages), "a hash names a page")
        keys, found = [f"{PAGES}/{page.name}" for page in pages], []
        for page, key, data in zip(pages, keys, self._store.read_many(keys), strict=True):
            with parsing(key, self._store.location, _REMEDY):
                if data is None:
                    raise ValueError("it is missing")
                found.append(checked(self._store, key, data, partial(_content, page)))
        return found

    def _write_page(self, data: bytes) -> str:
        name = xxh3_128_hexdigest(data)
        if name not in self._saved_pages:
            if not self._store.create(key := f"{PAGES}/{name}", data):
                self._store.sync([key])  # Its writer may not have got that far.
            self._saved_pages.add(name)
        return name
