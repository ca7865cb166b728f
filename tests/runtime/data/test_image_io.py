import io
import os
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pytest
import timm
import torch
from PIL import ExifTags, Image, ImageOps

from spq_runtime import DataError, UnsupportedModelError
from spq_runtime.data.image_io import list_image_paths, read_image
from spq_runtime.data.loading import load_images

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8)
RGB_IMAGE = Image.fromarray(PIXELS)
GRAY_IMAGE = RGB_IMAGE.convert("L")
PALETTE_IMAGE = RGB_IMAGE.quantize(16)
UINT16_PIXELS = np.asarray(GRAY_IMAGE).astype(np.uint16) * 257


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_listing_skips_hidden_and_non_image_files(tmp_path):
    images = ["A.JPG", "café au lait.png", "deep/er/b.WebP", "deep/z.tiff", "folder.jpg/c.bmp"]
    create_files(
        tmp_path,
        *images,
        ".DS_Store",
        "._A.JPG",
        "Thumbs.db",
        "notes.txt",
        "labels.h5",
        "paper.pdf",
        ".thumbnails/d.png",
    )
    (tmp_path / "empty").mkdir()
    assert list_image_paths(str(tmp_path)) == [tmp_path / name for name in images]


def test_listing_follows_symlinks_without_cycles(tmp_path):
    create_files(tmp_path, "elsewhere/a.png", "root/b.png")
    root = tmp_path / "root"
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "loop").symlink_to(root)
    assert list_image_paths(root) == [root / "b.png", root / "linked/a.png"]


@pytest.mark.parametrize("name, message", [("", "no images"), ("gone", "No such"), ("a.txt", "Not a dir")])
def test_listing_rejects_path_without_images(tmp_path, name, message):
    create_files(tmp_path, "a.txt")
    with pytest.raises(DataError, match=message):
        list_image_paths(tmp_path / name)


@pytest.mark.parametrize(
    "name, stored, expected, options",
    [
        ("rgb.bmp", RGB_IMAGE, RGB_IMAGE, {}),
        ("rgb.webp", RGB_IMAGE, RGB_IMAGE, {"lossless": True}),
        ("rgb.ppm", RGB_IMAGE, RGB_IMAGE, {}),
        ("gray.pgm", GRAY_IMAGE, GRAY_IMAGE, {}),
        ("16-bit.pgm", Image.fromarray(UINT16_PIXELS), GRAY_IMAGE, {}),
        ("rgb.jp2", RGB_IMAGE, RGB_IMAGE, {}),
        ("gray.png", GRAY_IMAGE, GRAY_IMAGE, {}),
        ("palette.png", PALETTE_IMAGE, PALETTE_IMAGE, {}),
        ("rgba.png", RGB_IMAGE.convert("RGBA"), RGB_IMAGE, {}),
        ("cmyk.tiff", RGB_IMAGE.convert("CMYK"), RGB_IMAGE, {}),
        ("16-bit.png", Image.fromarray(UINT16_PIXELS), GRAY_IMAGE, {}),
        ("16-bit-big-endian.tiff", Image.fromarray(UINT16_PIXELS.astype(">u2")), GRAY_IMAGE, {}),
    ],
)
def test_image_formats_decode_to_expected_rgb(tmp_path, name, stored, expected, options):
    stored.save(tmp_path / name, **options)
    assert list_image_paths(tmp_path) == [tmp_path / name]
    np.testing.assert_array_equal(read_image(tmp_path / name), expected.convert("RGB"))


@pytest.mark.parametrize("name", ["rotated.png", "rotated.tiff"])
def test_exif_rotation_is_applied_once(tmp_path, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    RGB_IMAGE.rotate(90, expand=True).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / name), PIXELS)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tiff"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_corrupt_image_error_names_file(tmp_path, suffix, fraction):
    path = tmp_path / f"broken.{suffix}"
    RGB_IMAGE.save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(DataError, match=path.name):
        read_image(path)


@pytest.mark.parametrize(
    "size, message",
    [((12_000, 12_000), "120,000,000"), ((90_000, 90_000), "120,000,000"), ((90_000, 1), "500 times")],
)
def test_oversized_image_is_rejected_from_header(tmp_path, size, message):
    path = tmp_path / "huge.png"
    RGB_IMAGE.save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", *size)  # the pixel data is unchanged, so decoding would report truncation
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(DataError, match=message):
        read_image(path)


def test_32_bit_pixels_are_rejected(tmp_path):
    GRAY_IMAGE.convert("F").save(tmp_path / "float.tiff")
    with pytest.raises(DataError, match="32-bit"):
        read_image(tmp_path / "float.tiff")


def test_preprocessing_matches_timm(tmp_path):
    RGB_IMAGE.save(tmp_path / "a.png")
    model = timm.create_model("deit_tiny_patch16_224", depth=1)
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(RGB_IMAGE)
    assert torch.equal(load_images([tmp_path / "a.png"], model)[0], expected)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("features_only", [False, True])
@pytest.mark.parametrize(
    "name, arguments",
    [
        ("deit_tiny_patch16_224", {"depth": 3}),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1, 1, 1), "embed_dim": 24}),
    ],
)
def test_preprocessing_uses_actual_input_shape(tmp_path, name, arguments, features_only, channels):
    RGB_IMAGE.save(tmp_path / "a.png")
    options = {"img_size": (32, 64), "in_chans": channels, "features_only": features_only}
    model = timm.create_model(name, **options, **arguments)
    assert load_images([tmp_path / "a.png"], model).shape == (1, channels, 32, 64)


def test_load_images_rejects_incompatible_models():
    with pytest.raises(DataError, match="4 channels"):
        load_images([], timm.create_model("test_vit", in_chans=4))
    with pytest.raises(UnsupportedModelError, match="ResNet"):
        load_images([], timm.create_model("test_resnet"))


def test_mutually_linked_directories_are_listed_once_by_real_path(tmp_path):
    names = "abcde"
    create_files(tmp_path, *(f"{name}/z.png" for name in names))
    for name in names:
        for other in names:
            (tmp_path / name / other).symlink_to(tmp_path / other)
    assert list_image_paths(tmp_path) == [tmp_path / name / "z.png" for name in names]


def test_control_characters_in_file_name_are_escaped(tmp_path):
    create_files(tmp_path, "é\x1b[2J\x9b.png")
    with pytest.raises(DataError, match=r"é\\x1b\[2J\\x9b.png") as caught:
        read_image(list_image_paths(tmp_path)[0])
    assert str(caught.value).isprintable()


@pytest.mark.filterwarnings("error")
def test_overlapping_reads_ignore_warnings_only_in_their_threads(tmp_path, monkeypatch):
    """The first read to start also ends first, the order in which `catch_warnings` leaks its filter."""
    started, released, open_image = [Event(), Event()], [Event(), Event()], Image.open

    def open_when_released(path):
        started[int(path.stem)].set()
        assert released[int(path.stem)].wait(30)
        return open_image(path)

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)  # Pillow warns of each image
    monkeypatch.setattr(Image, "open", open_when_released)
    with ThreadPoolExecutor(2) as pool:
        reads = []
        for index in range(2):
            RGB_IMAGE.save(tmp_path / f"{index}.png")
            reads.append(pool.submit(read_image, tmp_path / f"{index}.png"))
            assert started[index].wait(30)
        with pytest.raises(UserWarning):
            warnings.warn("during the reads", stacklevel=1)
        for read, event in zip(reads, released, strict=True):
            event.set()
            assert read.result().mode == "RGB"
    with pytest.raises(UserWarning):
        warnings.warn("after the reads", stacklevel=1)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "I;16"])
def test_transparent_background_is_composited_on_white(tmp_path, mode):
    drawing = np.eye(8, dtype=np.uint8)
    if mode in ("RGBA", "LA"):
        image = Image.new(mode, (8, 8))
        image.putalpha(Image.fromarray(255 * drawing))
    else:  # value 1 is transparent, and value 0 is black
        image = Image.fromarray((1 - drawing).astype(np.uint16 if mode == "I;16" else np.uint8))
        image.info["transparency"] = 1
        if mode == "P":
            image.putpalette([0] * 6)
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), np.dstack([255 - 255 * drawing] * 3))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_despite_mistyped_exif_tag(orientation):
    def encode_jpeg(*other_entries):
        entries = [struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, orientation), *other_entries]
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)
        RGB_IMAGE.save(file := io.BytesIO(), "JPEG", exif=exif)
        return file

    mistyped_entry = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")  # text instead of a rational
    expected = ImageOps.exif_transpose(Image.open(encode_jpeg()))
    np.testing.assert_array_equal(read_image(encode_jpeg(mistyped_entry)), expected)


def test_unreadable_subdirectory_is_reported_or_skipped(tmp_path, monkeypatch):
    create_files(tmp_path, "a.png", "private/b.png")
    scan_directory, errors = os.scandir, []

    def deny_private_directory(path):  # permissions would not stop root
        if path.name == "private":
            raise PermissionError(13, "Permission denied")
        return scan_directory(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", deny_private_directory)
        with pytest.raises(DataError, match="private: Permission denied"):
            list_image_paths(tmp_path)
        assert list_image_paths(tmp_path, errors.append) == [tmp_path / "a.png"]
    assert len(errors) == 1 and "private" in str(errors[0])
