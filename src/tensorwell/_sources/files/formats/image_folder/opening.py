"""Finds a folder's images, their splits and classes, and the field that holds them all."""

import os
import warnings
from collections.abc import Sequence

import numpy as np

from tensorwell._core.values import images
from tensorwell._core.values.field import Field
from tensorwell._sources.files.access.failures import reading
from tensorwell._sources.files.access.paths import walk_files
from tensorwell._sources.files.access.signatures import IMAGE_ENDINGS
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents
from tensorwell._sources.files.common.splits import is_split
from tensorwell._sources.files.formats.image_folder.encoding import (
    encoded_image,
    probe_file,
    with_remedy,
)
from tensorwell._sources.files.formats.image_folder.source import ImageFolder, Picture
from tensorwell.errors import FormatError, SchemaError

_ENDINGS = tuple(f".{ending}" for ending in (*IMAGE_ENDINGS, "jpe", "jfif", "pbm", "avif"))
_UNREADABLE_ENDINGS = (".heic", ".heif", ".jxl", ".jp2", ".dcm", ".exr")


def open_format(
    request: Request,
    *,
    channels: int | None = None,
    classes: Sequence[str] | None = None,
    skip_damaged: bool = False,
) -> Contents:
    root = request.only_path("an image folder")
    if channels not in (None, 1, 2, 3, 4):
        raise SchemaError(
            f"An image cannot have {channels!r} channels; give channels=1, 2, 3 or 4."
        )
    if classes is not None and (isinstance(classes, str) or len(set(classes)) < len(classes)):
        raise SchemaError(f"The classes are {classes!r:.80}; give a list of distinct folder names.")
    # Reading a pipe or a device might never end. A broken link is reported as damage.
    paths = (p for p in walk_files(root, _is_clutter) if os.path.isfile(p) or not os.path.exists(p))
    found = [path.removeprefix(root).lstrip("/") for path in paths]
    _note_left_out(
        root,
        [n for n in found if n.lower().endswith(_UNREADABLE_ENDINGS)],
        "in a format that cannot be read",
    )
    splits = _splits(root, [name for name in found if name.lower().endswith(_ENDINGS)])
    labels = sorted({label for members in splits.values() for label in members.values() if label})
    names = labels if classes is None else list(classes)
    if unknown := set(labels) - set(names):
        raise SchemaError(f"{root!r} has the class {min(unknown)!r}; add it to classes=.")
    pictures = {
        split: _probed(root, members, skip_damaged)
        for split, members in splits.items()
        if request.split not in splits or split == request.split
    }
    infos = {picture.info for members in pictures.values() for picture in members}
    if not infos:
        raise FormatError(f"{root!r} holds no image that can be read; check the path.")
    field = _image_field(infos, channels)
    all_jpeg = all(info.format == "jpeg" for info in infos) and field.shape[2] in (1, 3)
    codec = "jpeg" if all_jpeg else "png"
    return {split: ImageFolder(root, p, field, codec, names) for split, p in pictures.items() if p}


def _is_clutter(name: str) -> bool:
    """Cameras name files "_DSC...", so here "_" hides nothing."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def _splits(root: str, names: list[str]) -> dict[str, dict[str, str | None]]:
    """For each workspace, its files with their classes."""
    tops = {name.partition("/")[0] for name in names if "/" in name}
    has_splits = bool(tops) and all(is_split(top) for top in tops)
    splits: dict[str, dict[str, str | None]] = {}
    loose = []
    for name in names:
        folders = name.split("/")[:-1]
        if has_splits and not folders:
            loose.append(name)
            continue
        split = folders.pop(0) if has_splits else ""
        splits.setdefault(split, {})[name] = folders[0] if folders else None
    for split, members in splits.items():
        if any(members.values()):
            loose += [name for name, label in members.items() if label is None]
            labelled = ((name, label) for name, label in members.items() if label)
            splits[split] = dict(sorted(labelled, key=lambda item: item[1]))
    _note_left_out(root, loose, "outside the class folders")
    return splits


def _probed(root: str, members: dict[str, str | None], skip_damaged: bool) -> list[Picture]:
    pictures, damaged = [], []
    shared: dict[images.ImageInfo, images.ImageInfo] = {}
    for name, label in members.items():
        path = os.path.join(root, name)
        try:
            with reading(path, "an image"):
                info = probe_file(path)
                if skip_damaged:
                    images.decode(encoded_image(path))
            pictures.append(Picture(name, label, shared.setdefault(info, info)))
        except FormatError as error:
            if not skip_damaged:
                raise with_remedy(error) from None
            damaged.append(name)
    _note_left_out(root, damaged, "damaged")
    return pictures


def _image_field(infos: set[images.ImageInfo], channels: int | None) -> Field:
    """Colour if any image has it; alpha and 16 bits only if all do."""
    sizes = {(info.height, info.width) for info in infos}
    if channels is None:
        colour = any(info.channels >= 3 for info in infos)
        channels = (3 if colour else 1) + all(info.channels % 2 == 0 for info in infos)
    dtype = np.uint16 if all(info.dtype == np.uint16 for info in infos) else np.uint8
    return Field(dtype, (*(sizes.pop() if len(sizes) == 1 else (None, None)), channels))


def _note_left_out(root: str, names: list[str], why: str) -> None:
    if names:
        count = f"{len(names):,} images that are" if len(names) > 1 else "1 image that is"
        warnings.warn(f"Left out of {root!r}: {count} {why}, such as {names[0]!r}.", stacklevel=2)
