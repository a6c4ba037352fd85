"""`skip_errors`: a row that fails is left out, and nothing else changes."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensorwell as tw
from tests.dataset.rows import Counting, joined, numbers, saved, stream
from tests.images import samples

DAMAGED = [0, 7, 8]


def photos():
    files = [samples.saved(np.full((4, 5, 3), n, np.uint8), "PNG") for n in range(20)]
    # The header and the end stay, so only decoding shows the damage.
    return [
        data[:41] + bytes(8) + data[49:] if n in DAMAGED else data for n, data in enumerate(files)
    ]


def in_folder(path):
    for number, data in enumerate(photos()):
        (path / f"{number:02}.png").write_bytes(data)
    return tw.dataset(path, "image")


def with_photos(path, files):
    db = tw.open(path / "photos.tw", mode="a")
    db.create_dimension("rows")
    db.create_tensor("image", "uint8", ("rows", None, None, 3), codec="png", data=files)
    return db


def in_database(path):
    return tw.dataset(with_photos(path, photos()))


def in_parquet(path):
    whole = [samples.saved(np.zeros((4, 5, 3), np.uint8), "PNG")]
    table = pq.read_table(tw.export(with_photos(path, whole), path / "whole.parquet"))
    pq.write_table(pa.table([photos()], schema=table.schema), path / "a.parquet")
    return tw.dataset(path / "a.parquet")


def failing(ds, bad, recipe="map_rows"):
    def check(given):
        if np.isin(given["x"], bad).any():
            raise ValueError("a bad row")
        return given

    return getattr(ds, recipe)(check)


@pytest.mark.parametrize("source", [in_folder, in_parquet, in_database])
@pytest.mark.parametrize("executor", ["thread", "process"])
def test_damaged_images_are_left_out_and_listed(tmp_path, source, executor):
    ds = source(tmp_path).with_index().map_rows(lambda row: {**row, "shade": row["image"].max()})
    options = {"shuffle": True, "executor": executor, "workers": 1}
    with tw.Loader(ds, 5, skip_errors=0.15, **options) as loader:
        batches = list(loader)
    whole = tw.Loader(numbers(20), 5, shuffle=True)
    expected = [[x for x in batch["x"] if x not in DAMAGED] for batch in whole]
    assert [batch["shade"].tolist() for batch in batches] == expected
    assert sorted(position for position, _ in loader.skipped) == DAMAGED
    assert all("PNG image is damaged" in str(error) for _, error in loader.skipped)
    assert loader.stats()["rows"] == 17 and loader.stats()["decode_seconds"] > 0


@pytest.mark.parametrize("source", [in_folder, in_parquet, in_database])
def test_damaged_images_raise_unless_they_may_be_masked(tmp_path, source):
    ds = source(tmp_path).with_index()
    with pytest.raises(tw.TensorwellError, match="PNG image is damaged"):
        list(tw.Loader(ds, 6))
    batches = list(tw.Loader(ds, 6, skip_errors=0.15, last="pad"))
    assert joined(batches, "mask") == [n < 20 and n not in DAMAGED for n in range(24)]
    assert [n for n, index in enumerate(joined(batches, "index")) if n != index] == [
        *DAMAGED,
        *range(20, 24),
    ]


@pytest.mark.parametrize("source", [in_parquet, in_database])
def test_a_damaged_image_does_not_stop_buckets_from_being_measured(tmp_path, source):
    ds = source(tmp_path).with_index().pad()
    loader = tw.Loader(ds, tw.ByLength("image", rows=4), skip_errors=0.2)
    assert sorted(joined(loader, "index")) == [n for n in range(20) if n not in DAMAGED]


@pytest.mark.parametrize("recipe", ["map", "map_rows"])
@pytest.mark.parametrize("batch_size", [4, tw.ByLength("x", rows=4), tw.ByKey("odd", 4)])
def test_steps_and_order_hold_on_every_rank(recipe, batch_size):
    ds, bad = tw.dataset({"x": np.arange(48), "odd": np.arange(48) % 2}), [0, 1, 20]
    for rank in range(2):
        options = {"shuffle": True, "rank": rank, "world_size": 2}
        loader = tw.Loader(failing(ds, bad, recipe), batch_size, skip_errors=0.2, **options)
        whole = stream(tw.Loader(ds, batch_size, **options))
        expected = [[x for x in batch["x"] if x not in bad] for batch in whole]
        assert [batch["x"] for batch in stream(loader)] == expected
        assert [at for at, _ in loader.skipped] == [x for x in joined(whole, "x") if x in bad]


def test_the_other_rows_keep_their_random_draws():
    def draws(ds):
        noisy = ds.map_rows(lambda row, rng: {**row, "draw": rng.random()}, rng=True)
        return joined(tw.Loader(noisy, 4, skip_errors=0.5), "draw")

    assert draws(failing(numbers(8), [5])) == np.delete(draws(numbers(8)), 5).tolist()


def test_the_allowance_is_a_share_of_each_epoch_rounded_up():
    ds = failing(numbers(100), [10, 30, 50])
    assert len(joined(tw.Loader(ds, 8, skip_errors=0.021).repeat(3), "x")) == 3 * 97
    loader, seen = tw.Loader(ds, 8, skip_errors=0.02), []
    with pytest.raises(ValueError, match="lets 2 of this rank's rows fail"):
        seen.extend(loader)
    assert len(seen) == 6 and [at for at, _ in loader.skipped] == [10, 30]
    assert saved(loader)["position"] == 48


def test_skipped_lists_the_latest_epoch_s_rows_as_their_batches_come():
    loader = tw.Loader(failing(numbers(12), [5, 9]), 4, skip_errors=1)
    assert [len(loader.skipped) for _ in loader.repeat(2)] == [0, 1, 2] * 2
    assert loader.batch_at(1)["x"].tolist() == [4, 6, 7] and len(loader.skipped) == 2
    assert loader.rows_at(1).tolist() == [4, 5, 6, 7]


def test_a_loop_that_moves_the_loader_gets_no_further_batch_of_the_old_place():
    loader = tw.Loader(failing(numbers(400), range(0, 400, 4)), 4, skip_errors=1, workers=0)
    firsts = []
    for batch in loader:
        firsts.append(batch["x"][0] // 4)
        if len(firsts) == 5:
            loader.skip(90)
    assert firsts == [*range(5), *range(95, 100)] and len(loader.skipped) == 10


@pytest.mark.parametrize("batch_size", [2, None])
def test_a_wholly_failed_batch_raises(batch_size):
    with pytest.raises(ValueError, match="Every row of this batch failed"):
        list(tw.Loader(failing(numbers(20), [10, 11]), batch_size, skip_errors=1))


def test_an_error_that_no_one_row_causes_raises():
    def fussy(batch):
        if len(batch["x"]) > 4:
            raise ValueError("too many")
        return batch

    with pytest.raises(ValueError, match="too many"):
        list(tw.Loader(numbers(20).map(fussy), 10, skip_errors=1))


def test_a_rank_without_a_row_is_not_stopped_by_its_stand_in():
    ds = failing(numbers(5), [0, 4])
    loader = tw.Loader(ds, 2, rank=1, world_size=2, last="pad", skip_errors=0.1)
    assert joined(loader, "mask") == [True, True, False, False] and not loader.skipped


@pytest.mark.parametrize("error", [OSError(5, "unreadable"), tw.StorageError("gone"), KeyError(3)])
def test_a_fault_of_the_source_raises(error):
    class Faulty(Counting):
        def read(self, rows, fields):
            if 15 in rows:
                raise error
            return super().read(rows, fields)

    with pytest.raises(type(error)):
        list(tw.Loader(tw.dataset(Faulty(20)).map(dict), 4, skip_errors=1))


def test_an_error_that_the_caller_is_handling_does_not_matter(tmp_path):
    loader = tw.Loader(in_folder(tmp_path), 5, skip_errors=0.15, workers=0)
    try:
        (tmp_path / "checkpoint").read_bytes()
    except FileNotFoundError:
        assert len(list(loader)) == 4 and len(loader.skipped) == 3


def test_a_photo_that_fails_its_checksum_is_a_fault_of_the_storage(tmp_path):
    photo = samples.saved(samples.picture(300, 300), "PNG")
    with_photos(tmp_path, [*photos()[1:7] * 200, photo]).close()
    (file,) = (p for p in tmp_path.rglob("*") if p.is_file() and photo in p.read_bytes())
    file.chmod(0o644)
    file.write_bytes(file.read_bytes().replace(photo[-999:-990], bytes(9)))
    with pytest.raises(tw.CorruptionError, match="checksum"):
        list(tw.Loader(tw.dataset(tw.open(tmp_path / "photos.tw")), 500, skip_errors=1))


def test_an_image_file_that_has_gone_is_a_fault_of_the_storage(tmp_path):
    ds = in_folder(tmp_path)
    os.remove(tmp_path / "15.png")
    with pytest.raises(tw.TensorwellError, match=r"15\.png"):
        list(tw.Loader(ds, 5, skip_errors=1))


@pytest.mark.parametrize("share", [True, -0.1, 5, "all", float("nan")])
def test_only_a_share_is_accepted(share):
    with pytest.raises(tw.SchemaError, match="from 0 to 1"):
        tw.Loader(numbers(3), 1, skip_errors=share)
