"""Writes the frame files in tests/data/fixtures, what the peers read from them, torchvision's
crops, sets in .npz files, and what F.interpolate makes of frames.

Run it with the packages of requirements.txt. NumPy and SpikingJelly write every file.
"""

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from safetensors.torch import save_file
from spikingjelly.datasets import utils
from torchvision import transforms

FIXTURES = Path(__file__).resolve().parents[2] / "tests" / "data" / "fixtures"
FRAMES = FIXTURES / "frames"
STEPS, CHANNELS, HEIGHT, WIDTH = 3, 2, 4, 5
DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", ">f8", ">i2"]

random = np.random.default_rng(0)


def made(name: str) -> Path:
    (FRAMES / name).mkdir(parents=True)
    return FRAMES / name


def save_events(path: Path, count: int) -> str:
    """An event every microsecond, in the form of SpikingJelly's events_np folders."""
    utils.np_savez(
        path,
        t=np.arange(count),
        x=random.integers(WIDTH, size=count),
        y=random.integers(HEIGHT, size=count),
        p=random.integers(CHANNELS, size=count),
    )
    return str(path)


def write_spikingjelly(scratch: Path) -> None:
    for folder in ["train/0", "train/1", "test/1"]:
        target = str(made(f"frames_number_3_split_by_number/{folder}"))
        utils.integrate_events_file_to_frames_file_by_fixed_frames_number(
            np.load, save_events(scratch / "a.npz", 90), target, "number", STEPS, HEIGHT, WIDTH
        )
    for label, count in enumerate([60, 20, 100]):
        events, target = save_events(scratch / "a.npz", count), str(made(f"duration_25/{label}"))
        utils.integrate_events_file_to_frames_file_by_fixed_duration(
            np.load, events, target, 25, HEIGHT, WIDTH
        )
    save_events(made("events_np/0") / "a.npz", 4)


def noise(dtype: str) -> NDArray[Any]:
    values = random.uniform(-100, 100, (STEPS, CHANNELS, HEIGHT, WIDTH))
    kind = np.dtype(dtype).kind
    return (values > 0 if kind == "b" else abs(values) if kind == "u" else values).astype(dtype)


def write_forms() -> None:
    folder = made("forms")
    for dtype in DTYPES:
        order = "-big-endian" if dtype.startswith(">") else ""
        np.save(folder / f"{np.dtype(dtype).name}{order}.npy", noise(dtype))
    np.save(folder / "column-major.npy", np.asfortranarray(noise("i1")))
    for version in [2, 3]:
        with (folder / f"version-{version}.npy").open("wb") as file:
            np.lib.format.write_array(file, noise("u1"), version=(version, 0))
    np.savez(folder / "stored.npz", before=np.arange(3), frames=noise("f4"), after=np.arange(2))
    np.savez_compressed(folder / "commented.npz", frames=noise("u1"))
    with zipfile.ZipFile(folder / "commented.npz", "a") as archive:
        archive.comment = b"A comment follows the record that is otherwise the last."
    # The records that an archive of over 2 GiB has.
    with mock.patch("zipfile.ZIP64_LIMIT", 10):
        np.savez_compressed(folder / "zip64.npz", before=np.arange(3), frames=noise("f2"))


def write_others() -> None:
    targets = random.normal(size=(STEPS, 4))
    np.savez_compressed(made("targets") / "a.npz", frames=noise("u1"), targets=targets)
    folder = made("unusable")
    np.save(folder / "complex.npy", noise("c8"))
    np.save(folder / "objects.npy", np.array({"frames": 1}))
    np.save(folder / "records.npy", np.zeros(3, [("x", "i2"), ("t", "i8")]))


def read_back() -> dict[str, torch.Tensor]:
    answers = {}
    for path in sorted(FRAMES.rglob("*.np?")):
        if not {"unusable", "events_np"} & set(path.parts):
            frames = utils.load_npz_frames(str(path)) if path.suffix == ".npz" else np.load(path)
            answers[str(path.relative_to(FRAMES))] = torch.tensor(frames.astype("f4", order="C"))
    answers["targets"] = torch.tensor(np.load(FRAMES / "targets/a.npz")["targets"]).float()
    return answers


def crops() -> dict[str, torch.Tensor]:
    """How RandomResizedCrop's boxes are distributed, and what it makes of one."""
    torch.manual_seed(0)
    answers = {}
    for height, width in [(28, 28), (13, 60)]:
        picture = torch.zeros(1, height, width)
        draw = transforms.RandomResizedCrop.get_params
        boxes = torch.tensor([draw(picture, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(50000)])
        for name, column in zip(["top", "left", "height", "width"], boxes.T, strict=True):
            answers[f"{name} in {height}x{width}"] = column.bincount(minlength=61) / len(boxes)
    planes = torch.randn(2, 9, 11)
    answers["planes"] = planes
    answers["box 2 3 5 7"] = transforms.functional.resized_crop(planes, 2, 3, 5, 7, [9, 11])
    # No square has all of this picture's area, so the box is the one in the middle.
    crop = transforms.RandomResizedCrop(8, scale=(1, 1), ratio=(1, 1))
    answers["rgb.png"] = transforms.PILToTensor()(crop(Image.open(FIXTURES / "images/rgb.png")))
    return {name: answer.contiguous() for name, answer in answers.items()}


def write_sets() -> None:
    """Element i of every x is i % 251, in row-major order, and sample i has the label i % 3."""
    folder = FIXTURES / "sets"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    many = (np.arange(130 * 9 * 15) % 251).astype("u1").reshape(130, 9, 15)
    x, y = many.reshape(-1)[:120].reshape(6, 4, 5), np.arange(6) % 3
    np.savez(folder / "keras.npz", x_test=x[:2], x_train=x, y_train=y, y_test=y[:2])
    np.savez(folder / "test-named.npz", x=x, y=y, x_test=x[:1], y_test=y[:1])
    parts = {"train": 6, "val": 3, "test": 1}
    medmnist: dict[str, Any] = {f"{part}_images": x[:count] for part, count in parts.items()}
    medmnist |= {f"{part}_labels": y[:count, None] for part, count in parts.items()}
    np.savez_compressed(folder / "medmnist.npz", **medmnist)
    np.savez(folder / "plain.npz", X=x.astype(">f4"), y=y.astype("f8"), names=["a", "b", "c"])
    np.savez(folder / "unnamed.npz", x[..., None], y)
    np.savez(folder / "one-hot.npz", data=x, target=np.eye(4)[y])
    np.savez(folder / "words.npz", x=x, y=np.array(["a", "b", "c"])[y])
    np.savez(folder / "rivals.npz", x=x, data=x, y=y)
    np.savez(folder / "lone.npz", x[0])
    np.savez_compressed(
        folder / "column-major.npz", x=np.asfortranarray(many), y=np.arange(130) % 3
    )


def interpolations() -> dict[str, torch.Tensor]:
    """Sparse counts of events, shrunk by a ratio of 8 to 3 as for dvs-vgg, and enlarged."""
    torch.manual_seed(0)
    answers = {"frames": torch.poisson(torch.full((3, 2, 16, 11), 0.5))}
    for mode in ["bilinear", "nearest", "area"]:
        for size in [(6, 4), (21, 11)]:
            name = f"{mode} {[2, *size]}"
            answers[name] = torch.nn.functional.interpolate(answers["frames"], size, mode=mode)
    return answers


def main() -> None:
    shutil.rmtree(FRAMES, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        write_spikingjelly(Path(scratch))
    write_forms()
    write_others()
    save_file(read_back(), FIXTURES / "frames.safetensors")
    save_file(crops(), FIXTURES / "crops.safetensors")
    write_sets()
    save_file(interpolations(), FIXTURES / "interpolations.safetensors")


if __name__ == "__main__":
    main()
