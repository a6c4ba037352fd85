"""A single-cell atlas that grows by cells and by genes, and is filtered, corrected and summarised.

Usage: python examples/cell_atlas.py
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import tensorwell as tw

rng = np.random.default_rng(0)


def new_cells(count: int, genes: int) -> dict:
    return {
        "expression": rng.poisson(0.3, (count, genes)),
        "tissue": rng.choice(["cortex", "thalamus", "retina"], count),
        "age": rng.uniform(5, 14, count),
        "reads": [rng.integers(10**6, size=rng.integers(4)) for _ in range(count)],
    }


class Embedding:
    """Stands for data larger than memory: anything with a shape and slices, such as HDF5."""

    dtype = np.dtype("float32")

    def __init__(self, cells: int) -> None:
        self.shape = cells, 64

    def __getitem__(self, rows: slice) -> np.ndarray:
        return np.ones((rows.stop - rows.start, 64), self.dtype)


with tempfile.TemporaryDirectory() as folder, tw.open(folder, mode="a") as db:
    with db.transaction("create the atlas"):
        ws = db.create_workspace("brain")
        ws.create_dimension("cells")
        ws.create_dimension("genes")
        ws.create_tensor("species", data="Homo sapiens")
        ws.create_tensor("gene", dims=("genes",), data=[f"G{n}" for n in range(200)])
        ws.create_tensor("expression", "uint16", ("cells", "genes"), sparse=True)
        ws.create_tensor("tissue", "string", ("cells",))
        ws.create_tensor("age", "float32", ("cells",))
        ws.create_tensor("reads", "int64", ("cells", None))
        ws.create_index("tissue")

    cells = new_cells(3000, 200)
    ws.append("cells", cells)
    ws.append("genes", {"gene": ["XIST", "SOX2"], "expression": rng.poisson(2, (3000, 2))})
    assert ws["expression"].shape == (len(ws["tissue"]), len(ws["gene"])) == (3000, 202)

    for wrong in [new_cells(5, 202) | {"age": [7.0]}, {"tissue": ["cortex"]}]:
        try:
            ws.append("cells", wrong)
        except tw.SchemaError as error:
            print("Refused:", error)
    assert ws.dimensions == {"cells": 3000, "genes": 202}

    view = ws.select((ws["tissue"] == "cortex") & (ws["age"] > 10), ws["gene"].isin(["SOX2", "G7"]))
    old_cortex = (cells["tissue"] == "cortex") & (cells["age"].astype("float32") > 10)
    assert view.positions("cells").tolist() == np.flatnonzero(old_cortex).tolist()
    print(view)

    ws["expression"].oindex[[4, 2], [9, 0, 5]] = [[1, 2, 3], [4, 5, 6]]
    assert ws["expression"].oindex[[2, 4], [0, 9]].toarray().tolist() == [[5, 4], [2, 1]]

    tissues, summary = ws.groupby("tissue").agg("expression", ["mean", "nnz"])
    print(dict(zip(tissues, summary["mean"][:, -1].round(2).tolist(), strict=True)))

    # A reader sees no embedding, and then all of it.
    reader = tw.open(folder)["brain"]
    with ThreadPoolExecutor() as pool:
        making = pool.submit(
            ws.create_tensor, "embedding", dims=("cells", 64), data=Embedding(3000)
        )
        while "embedding" not in reader and not making.done():
            assert len(reader["age"][:]) == 3000
        making.result()
    assert reader["embedding"][:].all()
    print(reader)
