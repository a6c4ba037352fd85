"""Which annotations say what the positions of a dimension are, as a gene's name does."""

from tensorwell._sources.files.common.source import FileSource


def label_names(annotations: FileSource) -> list[str]:
    """Those that are text; else all of one axis. Counts and flags may differ from file to file."""
    flat = [name for name, field in annotations.schema.items() if not field.shape]
    numbering = list(map(str, range(len(annotations))))
    texts = [
        name
        for name in flat
        if annotations.schema[name].dtype.kind == "O"
        and annotations.whole(name).tolist() != numbering
    ]
    return texts or flat
