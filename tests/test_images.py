import numpy as np
import pytest
from catalogs import encoded
from PIL import Image

from pmtl_lightning.catalog import images
from pmtl_lightning.catalog.images import decode, first_readable
from pmtl_lightning.threads import in_threads

SIZE = 32


def upright():
    pixels = np.full((SIZE, SIZE, 3), 255, np.uint8)
    pixels[:16, :16], pixels[16:, 16:] = (255, 0, 0), (0, 0, 255)
    return Image.fromarray(pixels)


def transparent():
    pixels = np.array(upright().convert("RGBA"))
    pixels[(pixels == 255).all(2)] = 0
    return Image.fromarray(pixels)


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(upright().transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100, subsampling=0)


@pytest.mark.parametrize(
    "data",
    [
        encoded(upright().convert("CMYK"), "JPEG", quality=100),
        encoded(upright().convert("P")),
        encoded(transparent()),
        encoded(transparent(), "GIF"),
        encoded(upright(), "WEBP", lossless=True),
        rotated(),
    ],
    ids=["cmyk", "palette", "transparent", "transparent palette", "webp", "rotated"],
)
def test_a_photo_gives_the_pixels_of_its_upright_rgb_copy_on_white(data):
    assert np.abs(decode(data, SIZE)[0].astype(int) - np.array(upright())).max() <= 3


@pytest.mark.parametrize("bits", [8, 16])
def test_grey_photos_keep_their_shades(bits):
    grey = np.array(upright().convert("L"))
    stored = grey if bits == 8 else grey.astype(np.uint16) * 257
    assert (decode(encoded(Image.fromarray(stored)), SIZE)[0] == grey[..., None]).all()


def test_a_png_named_jpg_is_read_by_content(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encoded(upright()))
    assert (first_readable([str(tmp_path / "a.jpg")], SIZE).pixels == np.array(upright())).all()


def test_a_large_tall_photo_is_fitted_whole_on_white():
    pixels = decode(encoded(Image.new("RGB", (500, 1000)), "JPEG"), SIZE)[0]
    assert (pixels[:, 8:24] == 0).all()
    assert (pixels[:, :8] == 255).all()


def test_a_jpeg_that_is_cut_short_fails():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (200, 200, 3), np.uint8))
    assert first_readable([encoded(noise, "JPEG")[:-2000]], 16).failures[0][0] == "photo_unreadable"


def test_photos_over_a_limit_are_refused_by_name(monkeypatch):
    assert "64,000,000 pixels" in first_readable([encoded(Image.new("1", (9000, 9000)))], SIZE).note
    monkeypatch.setattr(images, "MAX_PHOTO_BYTES", 10)
    assert first_readable([encoded(upright())], SIZE).failures[0][0] == "photo_too_large"


def test_threads_keep_the_order_and_read_only_a_little_ahead():
    source = iter(range(100_000))
    doubled = in_threads(lambda number: 2 * number, source)
    assert [next(doubled) for _ in range(100)] == list(range(0, 200, 2))
    assert next(source) < 1000
