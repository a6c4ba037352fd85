"""AnnData's .h5ad."""

from tensorwell._sources.files.arrays.anndata import annotated_contents
from tensorwell._sources.files.common.chain import open_each
from tensorwell._sources.files.common.request import Request
from tensorwell._sources.files.common.source import Contents
from tensorwell._sources.files.formats.hdf5 import Hdf5Tree


def open_format(request: Request) -> Contents:
    return open_each(request, "h5ad", lambda path: annotated_contents(Hdf5Tree(path), request))
