"""Writes tests/data/fixtures/masks: the same masks in the forms that programs save them in, and
what torchvision's Resize, by the nearest pixel, and CenterCrop make of them."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from image_fixtures import FIXTURES, picture, png
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms

FOLDER = FIXTURES / "masks"
VOID = 255
VOC_COLOURS = [0, 0, 0, 128, 0, 0, 0, 128, 0] + [64, 64, 128] * 252 + [224, 224, 192]


def indexed(indices: NDArray[Any], palette: list[int]) -> Image.Image:
    image = Image.frombytes("P", indices.shape[::-1], indices.astype(np.uint8).tobytes())
    image.putpalette(palette)
    return image


def greys(*levels: int) -> list[int]:
    return [level for level in levels for _ in range(3)]


def write_three_classes(mask: NDArray[np.uint8], folder: Path) -> None:
    grey, voc = Image.fromarray(mask), indexed(mask, VOC_COLOURS)
    for ending in ("png", "bmp", "tif", "pgm", "gif"):
        grey.save(folder / f"grey.{ending}")
    for ending in ("png", "bmp", "tif"):
        voc.save(folder / f"palette.{ending}")
    voc.save(folder / "palette.gif", optimize=False)
    voc.save(folder / "transparent.png", transparency=0)
    indexed(mask, greys(0) * 256).save(folder / "black-palette.png")
    reordered = np.select([mask == VOID, mask == 2, mask == 0], [0, 1, 2], 3)
    indexed(reordered, greys(VOID, 2, 0, 1)).save(folder / "shrunk.png", bits=2)
    for mode in ("RGB", "RGBA", "LA"):
        grey.convert(mode).save(folder / f"{mode.lower()}.png")
    grey.convert("RGB").save(folder / "lossless.webp", lossless=True)
    for ending in ("png", "tif", "pgm"):
        Image.fromarray(mask.astype(np.uint16)).save(folder / f"16-bit.{ending}")
    Image.fromarray(mask.astype(np.int32)).save(folder / "int32.tif", compression="tiff_lzw")
    Image.fromarray(mask.astype(np.float32)).save(folder / "float32.tif")
    grey.resize((2 * grey.width, 2 * grey.height), Image.Resampling.NEAREST).save(folder / "2x.png")
    (folder / "interlaced.png").write_bytes(png(mask, 0, 8, interlaced=True))


def write_two_classes(mask: NDArray[np.uint8], folder: Path) -> None:
    white = Image.fromarray(mask * np.uint8(255))
    Image.fromarray(mask).save(folder / "zero-one.png")
    for ending in ("png", "gif", "tif"):
        white.save(folder / f"white.{ending}")
    white.convert("RGB").save(folder / "white.jpg", quality=90)
    for ending in ("png", "bmp", "tif", "pbm"):
        Image.fromarray(mask > 0).save(folder / f"1-bit.{ending}")
    indexed(1 - mask, greys(255, 0)).save(folder / "white-first.png", bits=1)
    Image.fromarray(mask * np.uint16(65535)).save(folder / "16-bit.png")


def write_listed(mask: NDArray[np.uint8], folder: Path) -> None:
    """These need the model's `mask_values`."""
    indexed(mask, VOC_COLOURS).convert("RGB").save(folder / "colours.png")
    indexed(mask, VOC_COLOURS).convert("RGB").save(folder / "colours.gif")
    levels = np.where(mask == VOID, 7, 1000 * (mask.astype(np.uint16) + 1)).astype(np.uint16)
    Image.fromarray(levels).save(folder / "thousands.png")


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    image = picture()
    choices = np.array([0, 1, 2, VOID], np.uint8)
    three = np.random.default_rng(1).choice(choices, (image.height, image.width))
    two = (three == 1).astype(np.uint8)
    for name, write, mask in [
        ("three", write_three_classes, three),
        ("two", write_two_classes, two),
        ("listed", write_listed, three),
    ]:
        (FOLDER / name).mkdir(parents=True)
        write(mask, FOLDER / name)
    image.save(FOLDER / "picture.png")
    expected = {}
    for name, mask in {"three": three, "two": two}.items():
        expected[f"{name}/13"] = torch.from_numpy(mask)
        for size in (8, 16):
            resize = transforms.Resize(size, transforms.InterpolationMode.NEAREST)
            cropped = transforms.CenterCrop(size)(resize(Image.fromarray(mask)))
            expected[f"{name}/{size}"] = torch.from_numpy(np.array(cropped))
    save_file(expected, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    main()
