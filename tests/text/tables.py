import tensorwell as tw


class Table(dict):
    """Every column of a file as a list, with dates as ISO text."""

    def __init__(self, path, **options):
        self.path, self.dataset = path, tw.dataset(path, **options)
        self.schema = self.dataset.schema
        self.types = {name: field.type_name for name, field in self.schema.items()}
        for name, column in self.dataset[:].items():
            assert column.dtype == self.schema[name].dtype
            self[name] = (column.astype(str) if column.dtype.kind == "M" else column).tolist()
