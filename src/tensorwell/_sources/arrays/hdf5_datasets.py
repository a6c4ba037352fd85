"""What h5py reads wrongly in silence, or calls damage: filters, sources and the names of enums."""

import os
from contextlib import nullcontext
from functools import cache
from typing import Any

from tensorwell._model.labels import CLASSES
from tensorwell._util.arrays import DType
from tensorwell._util.extras import require

_DEEPEST_VIEW = 16
_MOST_UNNAMED_CLASSES = 256


@cache
def h5py() -> Any:
    module = require("h5py", "hdf5", "An HDF5 file")
    # A fork while another thread is inside HDF5 would leave h5py's lock held in the child.
    lock = module._objects.phil
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return module


def enum_attrs(dtype: DType) -> dict[str, Any]:
    """An enum's names as classes, where a number without one stands for itself.

    Numbers that can be no place in a list are named as CF names flags.
    """
    members = h5py().check_enum_dtype(dtype.base) or {}
    names = {int(number): name for name, number in members.items()}
    count = max(names, default=-1) + 1
    is_listed = 0 < count <= len(names) + _MOST_UNNAMED_CLASSES
    attrs: dict[str, Any] = {}
    if is_listed:
        attrs[CLASSES] = [names.get(number, str(number)) for number in range(count)]
    if rest := sorted(number for number in names if number < 0 or not is_listed):
        meanings = " ".join("_".join(names[number].split()) for number in rest)
        attrs |= {"flag_values": rest, "flag_meanings": meanings}
    return attrs


def why_unreadable(dataset: Any, sources: list[str] | None = None, depth: int = 0) -> str | None:
    """Loads any filter that the dataset needs. Adds a virtual one's files to `sources`."""
    if dataset.is_virtual:
        reasons = (_source_problem(dataset, s, sources, depth) for s in dataset.virtual_sources())
        return next(filter(None, reasons), None)
    settings, is_there = dataset.id.get_create_plist(), h5py().h5z.filter_avail
    for number, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not is_there(number):
            require("hdf5plugin", "hdf5", f"The filter of the HDF5 dataset {dataset.name!r}")
        if not is_there(number):
            return (
                f"it needs the filter {number} {name.decode(errors='replace')[:60]!r}, whose "
                "plugin is not in HDF5_PLUGIN_PATH"
            )
    return None


def _source_problem(dataset: Any, source: Any, sources: list[str] | None, depth: int) -> str | None:
    """HDF5 gives the fill value for whatever it cannot find."""
    home, name = os.path.abspath(dataset.file.filename), source.file_name
    if "%b" in name + source.dset_name:  # As many as there are.
        return None
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", os.path.dirname(home))
    folders = [*filter(None, prefixes.split(":")), os.path.dirname(home), os.getcwd()]
    inside = os.path.basename(name) if os.path.isabs(name) else name
    places = [*[name] * os.path.isabs(name), *(os.path.join(f, inside) for f in folders)]
    path = home if name == "." else next(filter(os.path.isfile, places), None)
    problem = f"it is a view of {source.dset_name!r} in {name!r}, which"
    if path is None:
        return f"{problem} is missing; put that file back beside it"
    try:
        with nullcontext(dataset.file) if path == home else h5py().File(path, "r") as file:
            inner = file[source.dset_name]
            if depth > _DEEPEST_VIEW:
                return "it is a view of itself"
            if not _covers(inner, source):
                return f"{problem} is smaller than the view"
            if sources is not None and path != home:
                sources.append(path)
            return why_unreadable(inner, sources, depth + 1)
    except (OSError, KeyError, AttributeError) as error:
        return f"{problem} cannot be opened ({error})"


def _covers(inner: Any, source: Any) -> bool:
    spaces = h5py().h5s
    try:
        if source.src_space.get_select_type() == spaces.SEL_ALL:
            return bool(inner.size >= source.vspace.get_select_npoints())
        bounds = source.src_space.get_select_bounds()
    except (RuntimeError, ValueError):  # A selection without an end.
        return True
    ends = zip(bounds[1], inner.shape, strict=False) if bounds else ()
    return all(last < size or last >= spaces.UNLIMITED - 1 for last, size in ends)
