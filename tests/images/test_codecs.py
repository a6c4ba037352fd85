import struct
import zlib

import numpy as np
import pytest

import tensorwell as tw
from tensorwell._media.images import decode, decode_plain_jpegs, encode, probe
from tests.images.samples import by_pillow, picture, saved

MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
WITH_ALPHA = np.dstack([picture(), picture(seed=1)[..., 0]])
FILES = {
    "png 1-bit": (saved(picture(), "PNG", "1"), 1),
    "png grey": (saved(picture(), "PNG", "L"), 1),
    "png grey alpha": (saved(WITH_ALPHA, "PNG", "LA"), 2),
    "png palette": (saved(picture(), "PNG", "P"), 3),
    "png palette transparent": (saved(picture(), "PNG", "P", transparency=0), 4),
    "png colour": (saved(picture(), "PNG"), 3),
    "png alpha": (saved(WITH_ALPHA, "PNG"), 4),
    "jpeg grey": (saved(picture(), "JPEG", "L"), 1),
    "jpeg colour": (saved(picture(), "JPEG"), 3),
    "jpeg 444": (saved(picture(), "JPEG", subsampling=0), 3),
    "jpeg progressive": (saved(picture(), "JPEG", progressive=True), 3),
}
PNG, JPEG = FILES["png colour"][0], FILES["jpeg colour"][0]


def chunk(tag, body):
    return struct.pack(">I", len(body)) + tag + body + struct.pack(">I", zlib.crc32(tag + body))


def png_of(width, height, scanlines, interlace=0):
    header = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, interlace)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(scanlines))
    return PNG[:8] + chunks + chunk(b"IEND", b"")


@pytest.mark.parametrize("name", FILES)
def test_pixels_are_pillows_in_every_channel_count(name):
    data, channels = FILES[name]
    assert probe(data) == (name.split()[0], 24, 31, channels, np.uint8, 1)
    np.testing.assert_array_equal(decode(data), by_pillow(data, MODES[channels]))
    for wanted, mode in MODES.items():
        np.testing.assert_array_equal(decode(data, wanted), by_pillow(data, mode))


def test_cmyk_becomes_rgb():
    data = saved(picture(), "JPEG", "CMYK")
    assert probe(data).channels == 3
    assert np.abs(decode(data).astype(int) - by_pillow(data, "RGB")).max() <= 1


def test_interlaced_png(caplog):
    data = png_of(2, 2, bytes([0, 10, 0, 20, 0, 30, 40]), interlace=1)
    assert decode(data)[..., 0].tolist() == [[10, 20], [30, 40]]
    assert not caplog.records


def test_depths_are_rescaled_on_request():
    deep = np.array([[0, 256, 65535]], np.uint16)
    data = saved(deep, "PNG")
    np.testing.assert_array_equal(decode(data)[..., 0], deep, strict=True)
    assert decode(data, dtype=np.uint8).ravel().tolist() == [0, 1, 255]
    assert decode(encode(np.dstack([deep] * 3), "png"), 1).ravel().tolist() == [0, 256, 65535]
    shallow = saved(np.array([[0, 1, 255]], np.uint8), "PNG")
    assert decode(shallow, dtype=np.uint16).ravel().tolist() == [0, 257, 65535]


@pytest.mark.parametrize("data", [PNG, JPEG], ids=["png", "jpeg"])
@pytest.mark.parametrize("wrap", [bytearray, memoryview, lambda b: np.frombuffer(b, np.uint8)])
def test_any_buffer_decodes_into_a_flat_array(data, wrap):
    out = np.zeros(24 * 31 * 3, np.uint8)
    assert np.shares_memory(decode(wrap(data), out=out), out)
    np.testing.assert_array_equal(out, by_pillow(data, "RGB").ravel())
    with pytest.raises(tw.SchemaError, match="does not fit"):
        decode(wrap(data), out=out[1:])


@pytest.mark.parametrize("data", [PNG, JPEG], ids=["png", "jpeg"])
def test_every_cut_is_refused_and_trailing_data_is_not(data):
    for length in range(len(data)):
        with pytest.raises(tw.FormatError):
            probe(data[:length])
    np.testing.assert_array_equal(decode(data + b"appended video"), decode(data))


def test_a_thumbnails_end_marker_does_not_hide_a_cut():
    data = saved(picture(), "JPEG", exif=b"Exif\0\0" + JPEG)
    with pytest.raises(tw.FormatError, match="cut short"):
        probe(data[:-20])


def test_padded_jpegs_are_read_and_holed_ones_are_not():
    for padded in (JPEG[:20] + b"\0\0\0" + JPEG[20:], JPEG[:-2] + b"\0" * 40 + JPEG[-2:]):
        np.testing.assert_array_equal(decode(padded), decode(JPEG))
    with pytest.raises(tw.FormatError, match="damaged"):
        decode(JPEG[:-100] + JPEG[-2:])


def test_the_quick_way_leaves_all_but_plain_jpegs_of_the_right_shape():
    others = [saved(picture(*size), "JPEG") for size in [(31, 24), (8, 8), (50, 50)]]
    others += [PNG, b"", JPEG[:-100] + JPEG[-2:]]
    out = np.zeros((len(others) + 1, 24, 31, 3), np.uint8)
    assert decode_plain_jpegs([JPEG, *others], out) == list(range(1, len(out)))
    np.testing.assert_array_equal(out[0], decode(JPEG))


@pytest.mark.parametrize("channels", [(), (1,), (3,), (4,)])
def test_a_tensor_of_one_shape_decodes_each_file_as_decode_does(tmp_path, channels):
    count = channels[0] if channels else 1
    files = [saved(picture(), format, "L") for format in ("JPEG", "PNG")]
    if count > 1:
        files += [JPEG, PNG, JPEG[:20] + b"\0\0\0" + JPEG[20:], saved(picture(), "JPEG", "CMYK")]
    db = tw.open(tmp_path, mode="a")
    db.create_dimension("rows", size=len(files) + 1)
    tensor = db.create_tensor("x", "uint8", ("rows", 24, 31, *channels), codec="png")
    tensor[: len(files)] = files
    expected = [*(decode(file, count) for file in files), np.zeros((24, 31, count))]
    np.testing.assert_array_equal(tensor[:], np.reshape(expected, tensor.shape))


def test_a_flipped_bit_gives_an_error_or_pixels_and_never_wrong_png_pixels():
    for data in (PNG, JPEG):
        for position in range(len(data)):
            damaged = bytearray(data)
            damaged[position] ^= 4
            try:
                pixels = decode(damaged)
            except tw.FormatError:
                continue
            assert data is JPEG or np.array_equal(pixels, picture())


def test_an_image_too_large_to_decode_is_refused_from_its_header():
    with pytest.raises(tw.FormatError, match=r"60000 x 60000 .* 512 MiB"):
        decode(png_of(60_000, 60_000, b""))


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">u2"])
@pytest.mark.parametrize("shape", [(5, 3), (1, 1, 1), (1, 3, 2), (4, 5, 3), (3, 1, 4)])
def test_png_is_lossless(shape, dtype):
    pixels = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, shape).astype(dtype)[::-1]
    for given in (pixels, pixels.copy()):
        np.testing.assert_array_equal(decode(encode(given, "png")), np.atleast_3d(pixels))


@pytest.mark.parametrize("pixels", [picture(), picture()[..., 0]], ids=["colour", "grey"])
def test_jpeg_is_close(pixels):
    assert np.abs(decode(encode(pixels, "jpeg")).astype(int) - np.atleast_3d(pixels)).mean() < 5


@pytest.mark.parametrize(
    ("shape", "dtype", "codec"),
    [
        ((4, 4), "f4", "png"),
        ((4, 4, 5), "u1", "png"),
        ((4,), "u1", "png"),
        ((0, 4), "u1", "png"),
        ((4, 4, 4), "u1", "jpeg"),
        ((4, 4), "u2", "jpeg"),
        ((1, 70_000), "u1", "jpeg"),
        ((4, 4), "u1", "gif"),
    ],
)
def test_what_a_codec_cannot_hold_is_refused(shape, dtype, codec):
    with pytest.raises(tw.SchemaError, match=codec):
        encode(np.zeros(shape, dtype), codec)
