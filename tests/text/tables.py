import numpy as np

from tensorwell._sources.opening import open_files


class Table(dict):
    """Every column of a file as a list, with dates as ISO text."""

    def __init__(self, path, **options):
        self.source = source = open_files(path, **options)
        self.schema = source.schema
        self.types = {name: field.type_name for name, field in source.schema.items()}
        for name, column in source.read(np.arange(len(source)), list(source.schema)).items():
            assert column.dtype == source.schema[name].dtype
            self[name] = (column.astype(str) if column.dtype.kind == "M" else column).tolist()
