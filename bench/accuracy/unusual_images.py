"""Out-of-distribution evaluation images, each generated from a photograph."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from random import Random
from string import ascii_lowercase

from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageFont, ImageOps

from spq_runtime.data.image_io import read_image
from spq_runtime.utils.files import replace_file_atomically

IMAGE_SIZE = 256


def _center_on_canvas(image: Image.Image, color: str) -> Image.Image:
    canvas = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), color)
    canvas.paste(image, ((IMAGE_SIZE - image.width) // 2, (IMAGE_SIZE - image.height) // 2))
    return canvas


def make_cutout(photograph: Image.Image, rng: Random) -> Image.Image:
    """Shrink `photograph` to about a third of the side and center it on white, like a product photograph."""
    return _center_on_canvas(photograph.resize((92, 92)), "white")


def make_letterbox(photograph: Image.Image, rng: Random) -> Image.Image:
    short_side = rng.randrange(96, 160)
    size = rng.choice(((IMAGE_SIZE, short_side), (short_side, IMAGE_SIZE)))
    return _center_on_canvas(ImageOps.fit(photograph, size), rng.choice(("black", "gray")))


def make_drawing(photograph: Image.Image, rng: Random) -> Image.Image:
    """Draw the outlines of `photograph` in black on white."""
    shapes = ImageOps.posterize(
        photograph.resize((IMAGE_SIZE, IMAGE_SIZE)).convert("L").filter(ImageFilter.GaussianBlur(4)), 2
    )
    return shapes.filter(ImageFilter.FIND_EDGES).point(lambda edge: 0 if edge else 255).convert("RGB")


def make_invoice(photograph: Image.Image, rng: Random) -> Image.Image:
    """Draw rows of small text and prices, some of them underlined."""
    page = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(rng.randrange(8, 13))
    for top in range(rng.randrange(20, 60), rng.randrange(150, 240), 15):
        words = ("".join(rng.choices(ascii_lowercase, k=rng.randrange(3, 8))) for _ in range(3))
        draw.text((24, top), " ".join(words), "black", font)
        draw.text((232, top), f"{rng.uniform(1, 999):.2f}", "black", font, "ra")
        if rng.random() < 0.3:
            draw.line((24, top + 14, 232, top + 14), "gray")
    return page


def make_underexposed(photograph: Image.Image, rng: Random) -> Image.Image:
    return ImageEnhance.Brightness(photograph).enhance(0.15)


KINDS = {
    "cut-outs": make_cutout,
    "letterboxes": make_letterbox,
    "drawings": make_drawing,
    "invoices": make_invoice,
    "underexposed": make_underexposed,
}
IMITATED_KINDS = ("cut-outs", "letterboxes", "drawings")  # by calibration's plain backgrounds and outline images


def generate_unusual_images(kind: str, photographs: Sequence[Path], cache_directory: Path) -> list[Path]:
    """Return the path of one image of `kind` for each photograph. Images are cached under `cache_directory`."""
    directory, paths = cache_directory / kind, []
    directory.mkdir(parents=True, exist_ok=True)
    for photograph in photographs:
        seed = zlib.crc32(photograph.read_bytes())
        paths.append(directory / f"{seed:08x}.png")
        if not paths[-1].exists():
            with replace_file_atomically(paths[-1]) as temporary_path:
                KINDS[kind](read_image(photograph), Random(seed)).save(temporary_path, "PNG")
    return paths
