"""The one decoder of photos, for training and for prediction."""

import io
import stat
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash
from PIL import ExifTags, Image, ImageOps

from pmtl_lightning.catalog import storage
from pmtl_lightning.catalog.products import Photo, is_fetched

MAX_PHOTO_BYTES = 64 << 20
MAX_PHOTO_PIXELS = 64_000_000
# Pillow also opens formats that start other programs, such as EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
THUMBNAIL_SIZE = 96
CHECK_SIZE = 16  # to learn whether a photo can be read
WHITE = (255, 255, 255)
NOTES = {
    "photo_missing": "photo missing",
    "photo_forbidden": "photo may not be read",
    "photo_empty": "photo file is empty",
    "photo_unreadable": "photo is damaged or not an image",
    "photo_too_large": f"photo is over the limit of {MAX_PHOTO_BYTES >> 20} MiB or {MAX_PHOTO_PIXELS:,} pixels",
    "photo_url": "photo is a URL, which is not fetched",
}

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PHOTO_PIXELS is the stricter limit


class PhotoError(Exception):
    """Its argument is a key of `NOTES`."""


def read_photo(photo: Photo) -> bytes:
    if isinstance(photo, str):
        if not is_fetched(photo):
            raise PhotoError("photo_url")
        try:
            photo = storage.read(photo, MAX_PHOTO_BYTES + 1) if isinstance(photo, storage.Remote) else _read_file(photo)
        except ConnectionError:
            raise  # the storage is at fault, and going on would train or answer without photos that exist
        except FileNotFoundError, NotADirectoryError, ValueError:
            raise PhotoError("photo_missing") from None
        except PermissionError:
            raise PhotoError("photo_forbidden") from None
        except OSError:
            raise PhotoError("photo_unreadable") from None
    if not photo:
        raise PhotoError("photo_empty")
    if len(photo) > MAX_PHOTO_BYTES:
        raise PhotoError("photo_too_large")
    return photo


def _read_file(name: str) -> bytes:
    status = Path(name).stat()
    if not stat.S_ISREG(status.st_mode):
        raise PhotoError("photo_missing")
    if status.st_size > MAX_PHOTO_BYTES:
        raise PhotoError("photo_too_large")
    return Path(name).read_bytes()


def decode(encoded: bytes, size: int) -> tuple[np.ndarray, str]:
    """The upright RGB photo, fitted into a white square, and what had to be converted on the way."""
    Image.init()
    try:
        image: Image.Image = Image.open(io.BytesIO(encoded), formats=[name for name in FORMATS if name in Image.OPEN])
        if image.width * image.height > MAX_PHOTO_PIXELS:
            raise Image.DecompressionBombError
        scale = size / max(image.size)
        # A JPEG can skip detail while it decodes. Keeping twice the size leaves the last, smooth step to `resize`.
        image.draft(None, (max(1, round(2 * scale * image.width)), max(1, round(2 * scale * image.height))))
        converted = "" if image.mode == "RGB" else image.mode
        if image.getexif().get(ExifTags.Base.Orientation, 1) in range(2, 9):
            image, converted = ImageOps.exif_transpose(image), converted or "rotated"
        if image.mode.startswith("I"):  # `convert` would clip 16 bits, not scale them
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, WHITE), image.convert("RGBA"))
        scale = size / max(image.size)
        width, height = max(1, round(scale * image.width)), max(1, round(scale * image.height))
        image = image.convert("RGB").resize((width, height), Image.Resampling.BICUBIC)
    except Image.DecompressionBombError:
        raise PhotoError("photo_too_large") from None
    except Exception:  # Pillow's decoders raise many types on damaged files
        raise PhotoError("photo_unreadable") from None
    pixels = np.full((size, size, 3), 255, np.uint8)
    top, left = (size - height) // 2, (size - width) // 2
    pixels[top : top + height, left : left + width] = np.asarray(image)
    return pixels, converted


def photo_key(encoded: bytes) -> int:
    return xxhash.xxh3_64_intdigest(encoded)


def as_jpeg(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG")
    return encoded.getvalue()


@dataclass(slots=True)
class Decoded:
    """A product's first readable photo, if it has one, and the failures before it. The digest of none is 0."""

    pixels: np.ndarray | None = None
    digest: int = 0
    converted: str = ""
    failures: list[tuple[str, str]] = field(default_factory=list)

    @property
    def note(self) -> str:
        if self.pixels is not None:
            return "a later photo was used: " + NOTES[self.failures[0][0]] if self.failures else ""
        return NOTES[self.failures[0][0]] if self.failures else "no photo"


def first_readable(
    photos: Sequence[Photo], size: int, known: Mapping[int, str] = {}, read: Callable[[Photo], bytes] = read_photo
) -> Decoded:
    """A photo whose digest is `known`, with its conversion, has been decoded before. It comes without pixels."""
    failures = []
    for photo in photos:
        try:
            key = photo_key(encoded := read(photo))
            pixels, converted = (None, known[key]) if key in known else decode(encoded, size)
        except PhotoError as error:
            failures.append((error.args[0], photo if isinstance(photo, str) else "bytes in the table"))
        else:
            return Decoded(pixels, key, converted, failures)
    return Decoded(failures=failures)


def thumbnail(photos: Sequence[Photo]) -> bytes:
    """Empty where there is no readable photo."""
    pixels = first_readable(photos, THUMBNAIL_SIZE).pixels
    return b"" if pixels is None else as_jpeg(pixels)
