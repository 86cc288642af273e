"""Writes tests/data/fixtures: small images, what torchvision makes of them, and safetensors files.

Run it with the packages of requirements.txt. Pillow writes the forms that it can; the rest are
assembled here, and Pillow still decodes them for the expected values.
"""

import io
import shutil
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageFile
from safetensors.torch import save_file
from torchvision import transforms

FIXTURES = Path(__file__).resolve().parents[2] / "tests" / "data" / "fixtures"
# Channels, height and width: the picture's own size, a shrinking and an enlarging.
TARGETS = [(3, 13, 19), (3, 8, 8), (1, 16, 16)]
ADAM7 = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]


def noise(*shape: int) -> NDArray[np.uint8]:
    """Noise shows a filter or a crop that is off by a fraction of a pixel."""
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def picture(width: int = 19, height: int = 13, channels: int = 3) -> Image.Image:
    return Image.fromarray(noise(height, width, channels))


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def jpegs() -> dict[str, bytes]:
    image = picture(35, 40)
    plain = saved(image, "JPEG")
    cmyk = saved(Image.frombytes("CMYK", (19, 13), noise(13, 19, 4).tobytes()), "JPEG")
    transform = cmyk.index(b"Adobe") + 11
    tables = plain.index(b"\xff\xc4")
    return {
        "baseline.jpg": plain,
        "full-chroma.jpg": saved(picture(), "JPEG", subsampling=0),
        "grey.jpg": saved(image.convert("L"), "JPEG"),
        "progressive.jpg": saved(image, "JPEG", progressive=True),
        "cmyk.jpg": cmyk,
        "ycck.jpg": cmyk[:transform] + b"\2" + cmyk[transform + 1 :],
        "stray-bytes.jpg": plain[:tables] + b"\0\1\2" + plain[tables:-2] + b"stray\xff\xd9tail",
        "truncated.jpg": plain[:-400],
    }


def png(pixels: NDArray[np.uint8], colour_type: int, depth: int, interlaced: bool) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width = pixels.shape[:2]
    passes = [pixels[y::dy, x::dx] for x, y, dx, dy in ADAM7] if interlaced else [pixels]
    rows = b"".join(b"\0" + row.tobytes() for part in passes if part.size for row in part)
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def pngs() -> dict[str, bytes]:
    return {
        "rgb.png": saved(picture(), "PNG"),
        "tall.png": saved(picture(9, 50), "PNG"),
        "one-pixel.png": saved(picture(1, 1), "PNG"),
        "alpha.png": saved(picture(channels=4), "PNG"),
        "grey-alpha.png": saved(picture(channels=2), "PNG"),
        "one-bit.png": saved(picture().convert("1"), "PNG"),
        "palette.png": saved(picture().quantize(16), "PNG", transparency=3, bits=4),
        "16-bit.png": png(noise(13, 19, 8), 6, 16, interlaced=False),
        "interlaced.png": png(noise(13, 19, 3), 2, 8, interlaced=True),
        "interlaced-narrow.png": png(noise(5, 3, 1), 0, 8, interlaced=True),
        "truncated.png": saved(picture(), "PNG")[:-300],
    }


def gifs() -> dict[str, bytes]:
    frame = picture(19, 17).quantize(32)
    inset = bytearray(saved(picture(9, 7).quantize(8), "GIF", transparency=2))
    descriptor = inset.index(b",\0\0\0\0")
    struct.pack_into("<HH", inset, 6, 19, 13)
    struct.pack_into("<HH", inset, descriptor + 1, 4, 3)
    return {
        "interlaced.gif": saved(frame, "GIF", interlace=True),
        "animated.gif": saved(
            frame, "GIF", interlace=False, save_all=True, append_images=[frame.rotate(180)]
        ),
        "inset.gif": bytes(inset),
    }


def bmp(data: bytes, bits: int, compression: int = 0, table: bytes = b"", rows: int = 13) -> bytes:
    colours = len(table) // 4 if bits <= 8 else 0
    info = struct.pack("<IiiHHIIiiII", 40, 19, rows, 1, bits, compression, 0, 0, 0, colours, 0)
    return with_bmp_header(info + table, data)


def with_bmp_header(description: bytes, data: bytes) -> bytes:
    offset = 14 + len(description)
    return b"BM" + struct.pack("<III", offset + len(data), 0, offset) + description + data


def bmps() -> dict[str, bytes]:
    palette = noise(16, 4).tobytes()
    core = struct.pack("<IHHHH", 12, 19, 13, 1, 4) + noise(16, 3).tobytes()
    # In each row: a run, literal pixels with their padding, another run, and the row's end.
    runs8 = b"".join(bytes([9, y, 0, 3, 1, 2, 3, 0, 7, 15 - y, 0, 0]) for y in range(13))
    runs4 = b"".join(bytes([7, 16 + y, 0, 6, 18, 52, 86, 0, 6, 200 + y, 0, 0]) for y in range(13))
    return {
        "bmp-named.jpg": saved(picture(), "BMP"),
        "32-bit.bmp": saved(picture(channels=4), "BMP"),
        "8-bit.bmp": saved(picture().quantize(40), "BMP"),
        "one-bit.bmp": saved(picture().convert("1"), "BMP"),
        "os2.bmp": with_bmp_header(core, noise(13, 12).tobytes()),
        "555.bmp": bmp(noise(13, 40).tobytes(), 16),
        "565.bmp": bmp(noise(13, 40).tobytes(), 16, 3, struct.pack("<III", 0xF800, 0x7E0, 0x1F)),
        "top-down.bmp": bmp(noise(13, 60).tobytes(), 24, rows=-13),
        "rle8.bmp": bmp(runs8 + b"\0\1", 8, 1, palette),
        "rle4.bmp": bmp(runs4 + b"\0\1", 4, 2, palette),
        "truncated.bmp": saved(picture(), "BMP")[:-300],
    }


def webps() -> dict[str, bytes]:
    frames = {"save_all": True, "append_images": [picture().rotate(180)]}
    inset = Image.new("RGBA", (19, 13))
    inset.paste(picture(9, 7), (4, 2))
    return {
        "lossy.webp": saved(picture(35, 40), "WEBP"),
        "lossless.webp": saved(picture(), "WEBP", lossless=True),
        "lossy-alpha.webp": saved(picture(channels=4), "WEBP"),
        "lossless-alpha.webp": saved(picture(channels=4), "WEBP", lossless=True),
        "animated.webp": saved(picture(), "WEBP", **frames),
        "inset.webp": saved(inset, "WEBP", lossless=True, exact=True, **frames),
        "webp-named.jpg": saved(picture(), "WEBP", exif=b"Exif\0\0II*\0"),
    }


def tiff(pieces: list[bytes], tags: dict[int, list[int]], order: str = "<") -> bytes:
    """A 19x13 RGB page of strips, or of tiles if the tags give their size."""
    starts = [8 + sum(map(len, pieces[:i])) for i in range(len(pieces) + 1)]
    offsets, sizes = (324, 325) if 322 in tags else (273, 279)
    places = {offsets: starts[:-1], sizes: [len(piece) for piece in pieces]}
    tags = {256: [19], 257: [13], 258: [8] * 3, 259: [1], 262: [2], 277: [3]} | places | tags
    body, entries = b"".join(pieces), b""
    for tag, values in sorted(tags.items()):
        field = struct.pack(f"{order}{len(values)}H", *values)
        if len(field) > 4:
            body, field = body + field, struct.pack(f"{order}I", 8 + len(body))
        entries += struct.pack(f"{order}HHI", tag, 3, len(values)) + field.ljust(4, b"\0")
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def tiffs() -> dict[str, bytes]:
    image, rgb, rgba = picture(), noise(13, 19, 3), noise(13, 19, 4)
    rgba[..., :3] = rgba[..., :3] * (rgba[..., 3:] / 255)
    tiles = [zlib.compress(tile.tobytes()) for tile in noise(2, 16, 16, 3)]
    packed = {
        f"{name}.tif": saved(image, "TIFF", compression=name, strip_size=300)
        for name in ["raw", "packbits", "tiff_lzw", "tiff_adobe_deflate", "jpeg"]
    }
    turned = {
        f"orientation-{way}.tif": saved(
            image, "TIFF", compression="packbits", strip_size=300, tiffinfo={274: way}
        )
        for way in range(2, 9)
    }
    others = {
        "alpha.tif": saved(picture(channels=4), "TIFF"),
        "grey-alpha.tif": saved(picture(channels=2), "TIFF"),
        "palette.tif": saved(image.quantize(16), "TIFF"),
        "fax.tif": saved(image.convert("1"), "TIFF", compression="group4"),
        "cmyk.tif": saved(Image.frombytes("CMYK", (19, 13), noise(13, 19, 4).tobytes()), "TIFF"),
        "float.tif": saved(Image.fromarray(noise(13, 19).astype("f4") * 1.3 - 20), "TIFF"),
        "pages.tiff": saved(image.convert("L"), "TIFF", save_all=True, append_images=[image]),
        "big.tif": saved(image, "TIFF", big_tiff=True),
        "tiles.tif": tiff(tiles, {259: [8], 322: [16], 323: [16]}),
        "planes.tif": tiff([rgb[..., c].tobytes() for c in range(3)], {284: [2]}, ">"),
        "16-bit.tif": tiff([rgb.repeat(2).tobytes()], {258: [16] * 3}),
        "premultiplied.tif": tiff([rgba.tobytes()], {258: [8] * 4, 277: [4], 338: [1]}),
    }
    return packed | turned | others


def netpbms() -> dict[str, bytes]:
    def text(values: NDArray[np.uint8]) -> bytes:
        return " ".join(map(str, values.flat)).encode()

    return {
        "bytes.ppm": saved(picture(), "PPM"),
        "bytes.pgm": saved(picture().convert("L"), "PPM"),
        "bytes.pbm": saved(picture().convert("1"), "PPM"),
        "deep.ppm": b"P6 19 13 1023\n"
        + (noise(13, 19, 3).astype("u2") * 4).astype(">u2").tobytes(),
        "text.ppm": b"P3\r\n# A comment\r\n19 13\r\n255\r\n" + text(noise(13, 19, 3)),
        "text.pgm": b"P2\n19 # wide\n13\n15\n" + text(noise(13, 19) % 16) + b"\n",
        "text.pbm": b"P1\n19 13\n" + text(noise(13, 19) % 2).replace(b"1 ", b"1"),
    }


def expected(content: bytes, channels: int, height: int, width: int) -> torch.Tensor:
    image = Image.open(io.BytesIO(content)).convert("RGB")
    if channels == 1:
        image = image.convert("L")
    # Resize(n) means the shorter side; for an oblong target, the least size that covers it.
    cover = (
        max(height, width * image.height // image.width),
        max(width, height * image.width // image.height),
    )
    steps = [
        transforms.Resize(height if height == width else cover),
        transforms.CenterCrop((height, width)),
        transforms.PILToTensor(),
    ]
    result: torch.Tensor = transforms.Compose(steps)(image)
    return result.contiguous()


def write_images() -> None:
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    answers = {}
    for folder, files in [
        ("images", jpegs() | pngs() | gifs() | bmps()),
        ("more-images", webps() | tiffs() | netpbms()),
    ]:
        shutil.rmtree(FIXTURES / folder, ignore_errors=True)
        (FIXTURES / folder).mkdir(parents=True)
        for name, content in files.items():
            (FIXTURES / folder / name).write_bytes(content)
            for target in TARGETS:
                answers[f"{name} {list(target)}"] = expected(content, *target)
    save_file(answers, FIXTURES / "torchvision.safetensors")


def write_tensors() -> None:
    """Each dtype's extremes with their fp32 values, and a file that spikefit must write alike."""
    tensors = {"bool": torch.tensor([True, False])}
    for name in ["float64", "float32", "float16", "bfloat16"]:
        limits = torch.finfo(getattr(torch, name))
        values = [0.0, -1 / 3, limits.max, limits.tiny, -limits.tiny / 4, float("inf")]
        tensors[name] = torch.tensor(values, dtype=getattr(torch, name))
    for name in [f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]]:
        span = np.iinfo(name)
        tensors[name] = torch.from_numpy(np.array([span.min, 7, span.max], dtype=name))
    tensors |= {f"{name} as fp32": tensor.float().clone() for name, tensor in tensors.items()}
    tensors["float8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    save_file(tensors, FIXTURES / "dtypes.safetensors")
    weights = {"a.bias": torch.arange(2.0), "a.weight": torch.arange(2.0, 8.0).reshape(2, 3)}
    save_file(weights, FIXTURES / "weights.safetensors", {"classes": '["cat", "chèvre"]'})


def main() -> None:
    write_images()
    write_tensors()


if __name__ == "__main__":
    main()
