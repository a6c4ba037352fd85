"""AnnData's .h5ad."""

from tensorwell._sources.files.annotated import annotated_contents
from tensorwell._sources.files.base import Contents, Request
from tensorwell._sources.files.chain import open_each
from tensorwell._sources.files.hdf5 import Hdf5Tree


def open_format(request: Request) -> Contents:
    return open_each(request, "h5ad", lambda path: annotated_contents(Hdf5Tree(path), request))
