"""Transforms on processes, and JPEG decoding on threads, against torch's DataLoader."""

import io
from pathlib import Path

import numpy as np

import tensorwell as tw
from benchmarks.harness import race, report, seconds

BATCH = 32
WORKERS = 2


def spin(value: int, turns: int) -> int:
    for _ in range(turns):
        value = (value * 31 + 7) % 65_521
    return value


class Rows:
    """What torch's DataLoader takes: one row at a time."""

    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.make(row)


def torch_loader(rows: Rows):
    from torch.utils.data import DataLoader

    options = {"num_workers": WORKERS, "multiprocessing_context": "fork"}
    return DataLoader(rows, BATCH, shuffle=True, persistent_workers=True, **options)


def epoch_checking(loader, field: str, expected: int):
    def epoch() -> None:
        assert sum(int(batch[field].sum()) for batch in loader) == expected

    return epoch


def python_transform() -> None:
    count = 1024
    turns = round(100_000 * 0.001 / min(seconds(lambda: spin(1, 100_000)) for _ in range(9)))
    expected = sum(spin(row, turns) for row in range(count))
    ds = tw.dataset({"x": np.arange(count)}).map_rows(lambda row: {"y": spin(int(row["x"]), turns)})
    loaders = [
        torch_loader(Rows(count, lambda row: {"y": spin(row, turns)})),
        tw.Loader(ds, BATCH, shuffle=True, workers=1),
        tw.Loader(ds, BATCH, shuffle=True, workers=WORKERS, executor="process"),
    ]
    torch, thread, ours = race(*(epoch_checking(each, "y", expected) for each in loaders), rounds=9)
    what, note = "1 ms of Python a row on 2 processes", f"{count / ours:,.0f} rows/s"
    report(f"{what}, against one thread", thread / ours, at_least=1.7, note=note)
    report(f"{what}, against torch's 2 workers", torch / ours, at_least=1)


def photographs(count: int) -> list[bytes]:
    """Crops of scikit-learn's two sample photographs, as JPEG files."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    rng, photos, files = np.random.default_rng(0), load_sample_images().images, []
    for number in range(count):
        top, left = rng.integers(200), rng.integers(400)
        file = io.BytesIO()
        crop = photos[number % 2][top : top + 224, left : left + 224]
        Image.fromarray(crop).save(file, "JPEG", quality=90)
        files.append(file.getvalue())
    return files


def jpeg_decoding(scratch: Path) -> None:
    from PIL import Image

    files = photographs(2048)

    def with_pillow(row: int) -> dict:
        return {"image": np.array(Image.open(io.BytesIO(files[row]))), "row": row}

    db = tw.open(scratch / "photos.tw", mode="a")
    db.create_dimension("rows")
    db.create_tensor("image", "uint8", ("rows", 224, 224, 3), codec="jpeg")
    db.append("rows", {"image": files})
    ours = tw.Loader(tw.dataset(db).with_index("row"), BATCH, shuffle=True)
    for batch in ours:
        expected = with_pillow(batch["row"][0])["image"]
        assert np.abs(batch["image"][0].astype(int) - expected).mean() < 1
    loaders = torch_loader(Rows(len(files), with_pillow)), ours
    torch, threads = race(
        *(epoch_checking(each, "row", sum(range(len(files)))) for each in loaders)
    )
    what = "JPEG decoding on threads, against torch's 2 workers with Pillow"
    report(what, torch / threads, at_least=1, note=f"{len(files) / threads:,.0f} images/s")


def run(scratch: Path) -> None:
    python_transform()
    jpeg_decoding(scratch)
