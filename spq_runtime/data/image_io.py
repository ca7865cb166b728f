"""List and decode image files."""

import io
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from spq_runtime.errors import DataError
from spq_runtime.utils.warning_filters import ignore_warnings

ImageSource = str | os.PathLike | Image.Image
EncodedImage = bytes | bytearray | memoryview | BinaryIO

# Pillow recognizes these formats but leaves their decoding to other programs.
_EXTERNALLY_DECODED_FORMATS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
MAX_PIXELS = 120_000_000
MAX_ASPECT_RATIO = 500  # resizing scales the short side up, so a thin strip would grow without bound
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _get_image_extensions() -> set[str]:
    """Return the extensions that Pillow and its plugins read, plus HEIC, so that an undecodable one is reported."""
    formats = Image.registered_extensions()
    readable = {*Image.OPEN, "MPO"} - _EXTERNALLY_DECODED_FORMATS  # JPEG's reader opens MPO
    return {extension for extension, name in formats.items() if name in readable} | {".heic", ".heif"}


def list_image_paths(directory: str | Path, on_error: Callable[[DataError], None] | None = None) -> list[Path]:
    """Return the sorted paths of the images under `directory`, following symlinks and skipping hidden names.

    No file is opened. Raise DataError if `directory` has no images, or if it or a subdirectory cannot be listed. If
    `on_error` is given, it receives the error of a subdirectory, which is then skipped.
    """
    extensions = _get_image_extensions()
    paths = sorted(path for path in _iter_files(Path(directory), on_error) if path.suffix.lower() in extensions)
    if not paths:
        raise DataError(f"no images in {directory}; pass a directory of JPEG, PNG, WebP, BMP or TIFF files")
    return paths


def _iter_files(root: Path, on_error: Callable[[DataError], None] | None) -> Iterator[Path]:
    """Yield every file, visiting each directory once. Symlinks come last, so that real paths are preferred."""
    queue, visited = deque([root]), set()
    while queue:
        directory = queue.popleft()
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_path)
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as cause:
            error = DataError(f"cannot list {directory}: {cause.strerror}; pass a readable directory of images")
            if on_error is None or directory == root:
                raise error from cause
            on_error(error)
            continue
        for entry in entries:
            if entry.name.startswith("."):
                continue
            path = directory / entry.name
            if entry.is_symlink() and os.path.isdir(path):  # noqa: PTH112 (never raises, even for a symlink loop)
                queue.append(path)
            elif entry.is_dir(follow_symlinks=False):
                queue.appendleft(path)
            else:
                yield path


def read_image(source: ImageSource | EncodedImage) -> Image.Image:
    """Decode `source` to 8-bit RGB, with its EXIF orientation applied and any transparency composited on white.

    Raise DataError if it is unreadable, has 32-bit pixels, or exceeds `MAX_PIXELS` or `MAX_ASPECT_RATIO`.
    """
    name = getattr(source, "filename", None) or getattr(source, "name", None) or "in memory"
    name = source if isinstance(source, str | os.PathLike) else name
    try:
        with ignore_warnings(), _open_image(source) as image:  # Pillow warns of large images and damaged EXIF data
            _check_size(*image.size)
            image.load()  # applies and removes the orientation of a TIFF
            # ImageOps.exif_transpose would also serialize the other tags, which fails if one has the wrong type.
            transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
            rgb_image = _convert_to_rgb(image)
            return rgb_image if transpose is None else rgb_image.transpose(transpose)
    except Image.DecompressionBombError as error:
        raise DataError(f"the image {name} exceeds the limit of {MAX_PIXELS:,} pixels; shrink or remove it") from error
    except Exception as error:  # Pillow's decoders raise many types for damaged data
        raise DataError(f"cannot read the image {name}: {error}; convert or remove it") from error


def _open_image(source: ImageSource | EncodedImage) -> AbstractContextManager[Image.Image]:
    if isinstance(source, Image.Image):
        return nullcontext(source)  # the caller closes the image
    if isinstance(source, bytes | bytearray | memoryview):
        return Image.open(io.BytesIO(source))
    if isinstance(source, str | os.PathLike):
        if Path(source).exists() and not Path(source).is_file():  # reading a pipe would block indefinitely
            raise ValueError("it is not a regular file")
    elif isinstance(source, io.TextIOBase) or not hasattr(source, "read"):
        raise TypeError(f"its type is {type(source).__name__}, not a path, bytes, a binary file or a PIL image")
    return Image.open(source)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise ValueError(f"at {width}x{height}, one side is over {MAX_ASPECT_RATIO} times the other")


def _convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):  # 16-bit PGM opens as 32-bit
        pixels = np.asarray(image)  # Pillow's conversion would clip 16-bit values at 255
        image = Image.fromarray(np.where(pixels == image.info.get("transparency", -1), 255, pixels >> 8).astype("u1"))
    if image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no standard range")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
