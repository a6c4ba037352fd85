"""Folders of images, with one subfolder for each class, or a table that describes them."""

import os
import posixpath
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tensorwell._media import images
from tensorwell._media.image_files import BANDS, load_file, probe_file
from tensorwell._model.field import STRING, Field
from tensorwell._model.labels import CLASSES, LABEL
from tensorwell._model.merging import wider_dtype
from tensorwell._sources.base import Contents, FileSource, OpenRequest
from tensorwell._sources.files import printable, reading
from tensorwell._sources.folders import is_ignored
from tensorwell._sources.formats.image_folder.layout import (
    Members,
    pictures_and_metadata,
    splits_in,
)
from tensorwell._sources.formats.image_folder.metadata import Described, described
from tensorwell._sources.formats.image_folder.source import ImageFolder, Reading, with_remedy
from tensorwell._sources.joining import Chain
from tensorwell.errors import FormatError, SchemaError

Infos: TypeAlias = dict[str, images.ImageInfo]


def open_format(
    request: OpenRequest,
    *,
    channels: int | None = None,
    classes: Sequence[str] | None = None,
    skip_damaged: bool = False,
    palette: str = "colours",
    bits: int | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> Contents:
    _check_options(channels, classes, palette, bits, metadata)
    indices = palette == "indices"
    folders = [_folder_at(root, request, classes, indices, skip_damaged) for root in request.paths]
    # All are read alike, so a list of folders gives what one folder of all their pictures would.
    infos = {
        os.path.join(folder.root, name) if len(folders) > 1 else name: info
        for folder in folders
        for name, info in folder.infos.items()
    }
    how = _reading_for(os.path.commonpath(request.paths), infos, channels, bits, indices)
    found: dict[str, list[FileSource]] = {}
    for folder in folders:
        for split, source in _sources_in(folder, request, how, metadata or {}):
            found.setdefault(split, []).append(source)
    return {split: parts[0] if len(parts) == 1 else Chain(parts) for split, parts in found.items()}


class _Folder(NamedTuple):
    root: str
    pictures: list[str]
    tables: list[str]
    splits: dict[str, Members]
    chosen: list[str]
    classes: list[str]
    infos: Infos


def _folder_at(
    root: str,
    request: OpenRequest,
    classes: Sequence[str] | None,
    indices: bool,
    skip_damaged: bool,
) -> _Folder:
    pictures, tables = pictures_and_metadata(root, request.ignore)
    splits = splits_in(root, pictures, classes, described=bool(tables))
    labels = sorted({label for members in splits.values() for label in members.values() if label})
    names = labels if classes is None else list(classes)
    if unknown := set(labels) - set(names):
        raise SchemaError(f"{root!r} has the class {min(unknown)!r}; add it to classes=.")
    chosen = [str(request.split)] if request.split in splits else list(splits)
    infos = _probed(root, [n for split in chosen for n in splits[split]], indices, skip_damaged)
    if not infos:
        raise FormatError(f"{root!r} holds no image that can be read; check the path.")
    return _Folder(root, pictures, tables, splits, chosen, names, infos)


def _sources_in(
    folder: _Folder, request: OpenRequest, how: Reading, metadata: Mapping[str, Any]
) -> Iterator[tuple[str, ImageFolder]]:
    root, infos, known = folder.root, folder.infos, set(folder.pictures)

    def is_elsewhere(name: str) -> bool:
        return name in known or is_ignored(name, request.ignore)

    for split in folder.chosen:
        members = folder.splits[split]
        rows = Described([name for name in members if name in infos], {}, {}, {})
        if own := [t for t in folder.tables if _is_about(t, members, folder.splits)]:
            rows = described(root, own, rows.names, is_elsewhere, metadata)
        if rows.names:
            source = ImageFolder(root, rows.names, [infos[n] for n in rows.names], how)
            _add_fields(source, rows, members, folder.classes)
            yield split, source


def _check_options(channels: Any, classes: Any, palette: Any, bits: Any, metadata: Any) -> None:
    if channels not in (None, 1, 2, 3, 4):
        raise SchemaError(
            f"An image cannot have {channels!r} channels; give channels=1, 2, 3 or 4."
        )
    if classes is not None and (isinstance(classes, str) or len(set(classes)) < len(classes)):
        raise SchemaError(f"The classes are {classes!r:.80}; give a list of distinct folder names.")
    if palette not in ("colours", "colors", "indices"):
        raise SchemaError(f"palette is {palette!r:.80}; give 'colours' or 'indices'.")
    if bits not in (None, 8, 16):
        raise SchemaError(f"bits is {bits!r:.80}; give 8 or 16.")
    if metadata is not None and not isinstance(metadata, Mapping):
        raise SchemaError(f"metadata is {metadata!r:.80}; give a dict of that file's options.")


def _is_about(table: str, members: Members, splits: Mapping[str, Members]) -> bool:
    """One in a split's folder is that split's. Any other may name files anywhere."""
    folder = f"{posixpath.dirname(table)}/".lstrip("/")
    holders = [own for own in splits.values() if any(name.startswith(folder) for name in own)]
    return not holders or any(own is members for own in holders)


def _add_fields(source: ImageFolder, rows: Described, members: Members, classes: list[str]) -> None:
    for name in rows.schema.keys() & {"image", "path"}:
        raise FormatError(f"The metadata has a column {name!r}, as the folder has; rename it.")
    if LABEL not in rows.schema and members[rows.names[0]] is not None:
        numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
        source.add(LABEL, Field("int64"), np.array([numbers[members[n]] for n in rows.names], "i8"))
        source.attrs = {CLASSES: list(map(printable, classes))}
    source.add("path", Field(STRING), np.array(list(map(printable, rows.names)), STRING))
    for name, field in rows.schema.items():
        source.add(name, field, rows.columns[name])
    source.field_attrs = {name: own for name, own in rows.attrs.items() if name in rows.schema}


def _probed(root: str, names: Sequence[str], indices: bool, skip_damaged: bool) -> Infos:
    infos, damaged = {}, []
    shared: dict[images.ImageInfo, images.ImageInfo] = {}
    for name in names:
        path = os.path.join(root, name)
        try:
            with reading(path, "an image"):
                info = probe_file(path, indices=indices)
                if skip_damaged and isinstance(file := load_file(path, indices=indices), bytes):
                    images.decode(file)
            infos[name] = shared.setdefault(info, info)
        except FormatError as error:
            if not skip_damaged:
                raise with_remedy(error) from None
            damaged.append(name)
    if damaged:
        count = f"{len(damaged):,} images that are" if len(damaged) > 1 else "1 image that is"
        warnings.warn(
            f"Left out of {root!r}: {count} damaged, such as {damaged[0]!r}.", stacklevel=2
        )
    return infos


def _reading_for(
    root: str, infos: Infos, channels: int | None, bits: int | None, indices: bool
) -> Reading:
    """Colour if any image has it, and alpha if all do."""
    kinds = {info: name for name, info in reversed(infos.items())}
    sizes = {(info.height, info.width) for info in kinds}
    sides = sizes.pop() if len(sizes) == 1 else (None, None)
    counts, dtypes = (
        {getattr(i, part): n for i, n in kinds.items()} for part in ("channels", "dtype")
    )

    def differ(found: Mapping[Any, str], what: str, remedy: str) -> FormatError:
        listed = " and ".join(f"{name!r} has {value}" for value, name in list(found.items())[:2])
        return FormatError(f"The images of {root!r} differ in {what}: {listed}; {remedy}.")

    has_bands = any(info.format == BANDS for info in kinds)
    if has_bands and len(counts) > 1:
        raise differ(counts, "their bands", "leave one kind out with ignore=")
    fits_png = max(counts) <= 4 and dtypes.keys() <= {np.dtype(np.uint8), np.dtype(np.uint16)}
    # Class numbers and measurements widen as numbers do.
    if not fits_png or (indices and len(dtypes) > 1):
        if channels not in (None, *counts) or bits:
            raise SchemaError(f"{root!r} holds no pictures to convert; give no channels= or bits=.")
        dtype = reduce(lambda a, b: wider_dtype(a, b) or a, dtypes)
        return Reading(Field(dtype, (*sides, max(counts))), None, indices)
    if len(dtypes) > 1 and bits is None:
        raise differ(
            dtypes, "depth", "give bits=16 to scale the others up, or bits=8 to scale down"
        )
    if channels is None:
        colour = any(count >= 3 for count in counts)
        channels = (3 if colour else 1) + all(count % 2 == 0 for count in counts)
    field = Field(f"uint{bits}" if bits else next(iter(dtypes)), (*sides, channels))
    all_jpeg = all(i.format == "jpeg" for i in kinds) and channels in (1, 3) and bits != 16
    return Reading(field, "jpeg" if all_jpeg else "png", indices)
