"""How a database has stored its segments, which no public name tells."""

from tensorwell._layout.grid.segments import Stream


def streams(db, path, field="data"):
    """Those of a tensor's values at the latest version."""
    layers = db[path]._look(lambda _, node: node.columns["values"].layers)
    found = (Stream(*record) for layer in layers for record in layer.records[field].tolist())
    return [stream for stream in found if stream.stored]


def forms(db, path, field="data"):
    return {
        "packed" if stream.packed_shift else "zstd" if stream.chunk else "raw"
        for stream in streams(db, path, field)
    }
