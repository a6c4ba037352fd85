"""The CF conventions in NetCDF 3 and 4 and in Zarr 2 and 3, against xarray."""

import pickle

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tensorwell as tw
from tests.formats.support import assert_same, check, cut, dims_of, ingested, refuses, saved_recipe

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
KINDS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF4", 2, 3]


@pytest.fixture(params=KINDS)
def save(request, tmp_path):
    def save(data, **encoding):
        path = (
            tmp_path
            / f"{len(list(tmp_path.iterdir()))}.{'nc' if request.param in KINDS[:3] else 'zarr'}"
        )
        if path.suffix == ".nc":
            data.to_netcdf(path, format=request.param, encoding=encoding, unlimited_dims=["time"])
        else:
            data.to_zarr(path, zarr_format=request.param, encoding=encoding, consolidated=False)
        return path

    return save


def weather(day="2024-01-01", kelvin=280.0):
    cube = kelvin + np.arange(18.0).reshape(3, 2, 3) / 4
    cube[1, 0, 2] = np.nan
    return xr.Dataset(
        {
            "t": (("time", "lat", "lon"), cube, {"units": "K"}),
            "wet": ("time", [True, False, True]),
            "site": ("time", np.array(["Zürich", "", "Oslo"], object)),
            "lag": ("time", np.array([1, 2, 36], "m8[h]").astype("m8[ns]")),
        },
        {
            "time": pd.date_range(day, periods=3, freq="90min"),
            "lat": [10.0, 20],
            "lon": [1.0, 2, 3],
        },
    )


def packed(offset, dtype="f8"):
    numbers = (
        np.array([0.01, offset], dtype).tolist()
        if dtype == "f8"
        else np.array([0.01, offset], dtype)
    )
    return {
        "dtype": "i2",
        "scale_factor": numbers[0],
        "add_offset": numbers[1],
        "_FillValue": -32767,
    }


def by_xarray(path):
    options = {"engine": "zarr", "consolidated": False} if path.is_dir() else {}
    with xr.open_dataset(path, **options) as data:
        return data.load()


def rows_of(data):
    return {name: v.values for name, v in data.variables.items() if v.dims[:1] == ("time",)}


def test_values_are_xarrays(save):
    path = save(weather(), t=packed(280.0))
    check(path, rows_of(by_xarray(path)))
    with ingested(path) as db:
        assert (db["t"].dims, dict(db["t"].attrs)) == (("time", "lat", "lon"), {"units": "K"})
        assert db["lat"][:].tolist() == [10, 20]
    raw = tw.dataset(path, ["t", "time"], decode=False)[:]
    assert (raw["t"].dtype, raw["t"][1, 0, 2], raw["time"].tolist()) == ("i2", -32767, [0, 90, 180])


def test_files_with_their_own_packing_and_origins_join(save, db):
    days = [weather(f"2024-01-0{n}", 270.0 + 10 * n) for n in (1, 2)]
    paths = [
        save(days[0], t=packed(280.0)),
        save(days[1].transpose("time", "lon", "lat"), t=packed(290.0)),
    ]
    expected = xr.concat(
        [by_xarray(path).transpose("time", "lat", "lon") for path in paths], "time"
    )
    for path in paths:
        db.ingest(path)
    for joined in tw.dataset(db), tw.dataset(paths), tw.concat(map(tw.dataset, paths)):
        for name in "t", "time":
            assert_same(joined[:][name], expected[name].values)
    raw = db.create_workspace("raw")
    raw.ingest(paths[0], decode=False, fields="t")
    for options in {"decode": False}, {}:
        with pytest.raises(tw.SchemaError, match=r"scale_factor|add_offset"):
            raw.ingest(paths[1], fields="t", **options)


@pytest.mark.parametrize("decode", [True, False])
def test_an_export_to_zarr_means_the_same(save, tmp_path, decode):
    data = weather()[["t"]].assign(n=("time", [1, np.nan, 3]), f=("time", [np.nan, 1.5, 2]))
    path = save(data, t=packed(280.0), n={"dtype": "i4", "_FillValue": -9}, f={"_FillValue": -1e30})
    with ingested(path, decode=decode) as db:
        back = tw.export(db, tmp_path / "out.zarr")
        xr.testing.assert_equal(by_xarray(back), by_xarray(path))
        for name, rows in tw.dataset(back)[:].items():
            assert_same(rows, db[name][:])
        assert db["n"][:].tolist() == [1, None if decode else -9, 3]


def variable(path, values, kind="NETCDF4", size=None, **attrs):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        file.createDimension("time", size or len(values))
        made = file.createVariable(
            "v", values.dtype, "time", fill_value=attrs.pop("_FillValue", None)
        )
        made.set_auto_maskandscale(False)
        made[: len(values)] = values
        made.setncatts(attrs)
    return path


@pytest.mark.parametrize("kind", KINDS[::2][:2])
@pytest.mark.parametrize(
    ("values", "attrs"),
    [
        ([0.5, 1.25, np.nan], {"units": "days since 1900-01-01"}),
        ([0.0, 17e6], {"units": "hours since 2000-1-1 00:00:0.0 +02:00"}),
        (np.int32([1, 2]), {"units": "seconds since 2020-01-01T00:00:00.25Z"}),
        (np.int32([1, -9]), {"units": "minutes since 2020-01-01", "_FillValue": -9}),
        (np.int8([-1, 3]), {"_Unsigned": "true", "scale_factor": np.float32(0.5)}),
        (np.int16([7, 9]), {"scale_factor": np.float32(0.1), "add_offset": np.float32(3)}),
        (np.float32([1, -999]), {"missing_value": np.float32(-999)}),
    ],
)
def test_attributes(tmp_path, kind, values, attrs):
    path = variable(tmp_path / "a.nc", np.asarray(values), kind, **attrs)
    found = tw.dataset(path)[:]["v"]
    coder = xr.coders.CFDatetimeCoder(time_unit="us" if found.dtype == "M8[us]" else "ns")
    with xr.open_dataset(path, decode_times=coder) as data:
        assert found.dtype == data["v"].dtype
        assert_same(found, data["v"].values)


def test_calendars(tmp_path):
    def dates(values, units, calendar):
        path = variable(
            tmp_path / f"{calendar}.nc", np.array(values), units=units, calendar=calendar
        )
        return tw.dataset(path)[:]["v"].astype("M8[D]").astype(str).tolist()

    assert dates([17067072.0], "hours since 1-1-1 00:00:0.0", "standard") == ["1948-01-01"]
    assert dates([58, 59], "days since 2000-01-01", "noleap") == ["2000-02-28", "2000-03-01"]
    with pytest.raises(tw.FormatError, match=r"360_day.*decode=False"):
        dates([59], "days since 2000-01-01", "360_day")
    with pytest.raises(tw.FormatError, match=r"no fixed length.*decode=False"):
        dates([1], "months since 2000-01-01", "gregorian")


@pytest.mark.parametrize("kind", KINDS[:3])
def test_what_was_never_written_and_what_is_cut(tmp_path, kind):
    path = variable(tmp_path / "a.nc", np.float32([1]), kind, size=3000)
    assert np.isnan(tw.dataset(path)[:]["v"]).sum() == 2999
    cut(path)
    refuses(path)


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda data: data.assign_coords(lat=[10.0, 30]), "lat"),
        (lambda data: data.assign(t=data["t"].assign_attrs(units="degC")), "units"),
        (lambda data: data.assign_coords(height=10.0), "height"),
    ],
)
def test_a_file_that_means_something_else_is_refused(save, db, change, word):
    data = weather()[["t"]].assign_coords(height=2.0)
    paths = save(data), save(change(data))
    db.ingest(paths[0])
    with pytest.raises(tw.SchemaError, match=word):
        db.ingest(paths[1])
    with pytest.raises(tw.FormatError, match=word):
        tw.dataset(paths)
    assert db.version == 1


@pytest.mark.parametrize("coordinate", [0, 1, 3])
def test_records_that_were_never_written(tmp_path, coordinate):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("time", None), file.createDimension("z", 2)
        if coordinate:
            file.createVariable("time", "f8", ("time",))[:coordinate] = range(coordinate)
        file.createVariable("whole", "f8", ("time", "z"))[:3] = 1
        file.createVariable("v", "f4", ("time",), fill_value=-9.0)[:2] = [1, 2]
        file.createVariable("turned", "f4", ("z", "time"))[:, :1] = 4
        file.createVariable("n", "i4", ("time",))[:1] = [7]
        file.createVariable("name", str, ("time",))[0] = "first"
        file.createVariable("never", "f8", ("time",))
    nan = np.nan
    expected = {
        "whole": np.ones((3, 2)),
        "v": np.array([1, 2, nan], "f4"),
        "turned": np.array([[4, 4], [nan, nan], [nan, nan]], "f4"),
        "n": np.ma.masked_equal([7, 0, 0], 0),
        "name": ["first", "", ""],
        "never": np.full(3, nan),
    }
    for name, rows in expected.items():
        assert_same(tw.dataset(path, along="time")[:][name], rows, name)
    assert len(tw.dataset(path, ["v"])) == 3
    assert tw.dataset(path, decode=False)[:]["v"].tolist() == [1, 2, -9]


@pytest.mark.parametrize("lazy", [False, True])
def test_an_xarray_dataset_is_read_as_its_file_is(tmp_path, lazy):
    data = weather().assign_coords(height=2.0).assign_attrs(title="Weather")
    data.to_netcdf(path := tmp_path / "a.nc")
    with xr.open_dataset(path) if lazy else data as given, ingested(path) as theirs:
        with ingested(given) as ours:
            assert dims_of(ours) == dims_of(theirs) and ours.attrs["title"] == "Weather"
            assert dict(ours["t"].attrs) == dict(theirs["t"].attrs)
            for name, tensor in theirs.tensors.items():
                assert_same(ours[name][...], tensor[...], name)
        rows = tw.dataset(given, ["t", "time"])
        twin = pickle.loads(pickle.dumps(rows))
        assert saved_recipe(twin) == saved_recipe(rows)
        assert_same(twin[[2, 0]]["t"], data["t"].values[[2, 0]])
        assert_same(tw.dataset(given, along="lon")[1]["t"], data["t"].values[..., 1])


@pytest.mark.parametrize("form", [lambda d: d, lambda d: d["t"], lambda d: {"t": d["t"]}])
def test_xarrays_objects_are_joined_by_their_labels(form):
    data = weather()
    turned = data.transpose("time", "lon", "lat").isel(lat=[1, 0])
    joined = tw.concat([tw.dataset(form(data)), tw.dataset(form(turned))])
    assert_same(joined[:]["t"], np.concatenate([data["t"]] * 2))
    with ingested(form(data)) as db:
        assert db["t"].dims == ("time", "lat", "lon") and db["lat"][:].tolist() == [10, 20]
        with pytest.raises(tw.SchemaError, match="units of 't'"):
            db.ingest(form(data.assign(t=data["t"].assign_attrs(units="degC"))))


def test_xarrays_other_indexes():
    stacked = weather()[["t"]].stack(place=("lat", "lon"))
    with ingested(stacked) as db:
        assert db["t"].dims == ("time", "place") and db["lon"][:].tolist() == [1, 2, 3] * 2
    zoned = weather().assign_coords(time=pd.date_range("2024", periods=3, tz="Asia/Tokyo"))
    with ingested(zoned) as db:
        assert db["time"].attrs["timezone"] == "Asia/Tokyo"
        assert db["time"][0] == np.datetime64("2023-12-31T15")
    with pytest.raises(tw.FormatError, match="convert_calendar"):
        tw.dataset(weather().convert_calendar("noleap"))
