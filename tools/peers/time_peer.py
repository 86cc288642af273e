"""Trains a peer and prints what it measures, as lines of JSON. benchmark.py runs it.

A line comes as soon as its figure is known, so it survives a time-out or a lack of memory.
"""

import argparse
import ctypes
import json
import resource
import tempfile
import time
from importlib import metadata
from pathlib import Path

import torch
from idx import read_images
from model_file import LIBRARY_MODELS, Spec, batch_shape, is_sequence, read_model
from rivals import DTYPES, Trainer, channels_last
from torch import Tensor, nn
from training import class_scores

ALL_ARENAS = 4096  # jemalloc's MALLCTL_ARENAS_ALL


def report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def uses_jemalloc() -> bool:
    return "libjemalloc" in Path("/proc/self/maps").read_text(errors="replace")


def keep_freed_pages() -> None:
    """Turns jemalloc's purging off, for the arenas that there are and for those to come."""
    control = ctypes.CDLL(None).mallctl
    control.argtypes = [ctypes.c_char_p, *[ctypes.c_void_p] * 3, ctypes.c_size_t]
    never = ctypes.c_ssize_t(-1)

    def turn_off(owner: str) -> bool:
        name = f"{owner}.dirty_decay_ms".encode()
        return bool(control(name, None, None, ctypes.byref(never), ctypes.sizeof(never)) == 0)

    # An arena that no thread has used yet refuses.
    if not (turn_off("arenas") and sum(turn_off(f"arena.{i}") for i in range(ALL_ARENAS))):
        raise SystemExit("jemalloc refuses to stop purging")


def first_images(model: Spec, folder: Path, samples: int) -> tuple[Tensor, Tensor]:
    from torchvision import datasets, transforms

    channels, *area = model["input"]["shape"]
    steps = [transforms.Grayscale()] if channels == 1 else []
    steps += [transforms.Resize(max(area)), transforms.CenterCrop(area), transforms.ToTensor()]
    steps += [transforms.Normalize(model["input"].get("mean", 0), model["input"].get("std", 1))]
    images = datasets.ImageFolder(folder, transforms.Compose(steps))
    return next(iter(torch.utils.data.DataLoader(images, samples, shuffle=True)))


def one_batch(model: Spec, options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """It stays loaded. Dense arithmetic takes the same time on any data, so noise can stand in."""
    inputs = torch.randn(batch_shape(model, options.batch))
    labels = torch.arange(options.batch) % 2
    if options.images:
        images, classes = first_images(model, options.images, options.batch)
        rows = torch.arange(options.batch) % len(images)
        inputs, labels = images[rows], classes[rows]
    return channels_last(inputs.to(options.device), is_sequence(model)), labels.to(options.device)


def card_bytes(in_use_before: int) -> int:
    """The tensors' peak, plus the context. What the allocator merely caches is not counted."""
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved() - in_use_before
    return torch.cuda.max_memory_allocated() + max(context, 0)


def resident_peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def describe(network: nn.Module, device: str) -> str:
    used = {type(module).__module__.split(".")[0] for module in network.modules()}
    libraries = [name for name in ("snntorch", "spikingjelly") if name in used]
    words = [f"{name} {metadata.version(name)}" for name in libraries]
    words.append(f"torch {torch.__version__}")
    if device == "cpu":
        words.append("jemalloc" if uses_jemalloc() else "WITHOUT jemalloc, so slowed")
    return ", ".join(words)


def time_steps(model: Spec, options: argparse.Namespace) -> None:
    """On a CPU the first step shows the memory, while jemalloc still returns what is freed."""
    inputs, labels = one_batch(model, options)
    trainer = Trainer(model, options.peer, options.precision, inputs)
    report(notes=describe(trainer.network, options.device))
    trainer.make_optimizer_state()
    trainer.step(inputs, labels)
    if options.device == "cpu":
        report(peak_bytes=resident_peak())
        if uses_jemalloc():
            keep_freed_pages()
    for _ in range(options.warm_up - 1):
        trainer.step(inputs, labels)
    if options.device == "cuda":
        torch.cuda.reset_peak_memory_stats()  # forgets the workspaces that cuDNN only tried
    for _ in range(options.steps):
        start = time.perf_counter()
        trainer.step(inputs, labels)
        report(seconds=time.perf_counter() - start)
    if options.device == "cuda":
        report(peak_bytes=card_bytes(options.card_in_use))


def whole_epoch(model: Spec, options: argparse.Namespace) -> None:
    """What `spikefit train` does with an IDX folder: load, train, validate and save."""
    if uses_jemalloc():
        keep_freed_pages()
    images, labels = (
        part.to(options.device) for part in read_images(model, options.epoch, "train")
    )
    images = channels_last(images, sequence=False)
    trainer = Trainer(model, options.peer, options.precision, images[: options.batch])
    report(notes=describe(trainer.network, options.device))
    for rows in torch.randperm(len(images)).split(options.batch):
        with torch.compiler.set_stance("default" if len(rows) == options.batch else "force_eager"):
            trainer.step(images[rows], labels[rows])

    images, labels = read_images(model, options.epoch, "t10k")
    trainer.network.eval()
    # Compiling again, for this or for a short batch, would take longer than it saves.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        batches = channels_last(images.to(options.device), sequence=False).split(options.batch)
        outputs = torch.cat([trainer.outputs(batch) for batch in batches]).cpu()
    with tempfile.TemporaryFile() as file:
        torch.save([trainer.network.state_dict(), trainer.optimizer.state_dict()], file)
    correct = class_scores(model, outputs, {}).argmax(dim=1) == labels
    peak = resident_peak() if options.device == "cpu" else card_bytes(options.card_in_use)
    report(accuracy=float(correct.float().mean()), peak_bytes=peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    for word in ("--peer", "--device"):
        parser.add_argument(word, required=True)
    parser.add_argument("--precision", required=True, choices=DTYPES)
    for number in ("--batch", "--timesteps", "--threads", "--warm-up", "--steps"):
        parser.add_argument(number, required=True, type=int)
    parser.add_argument("--images", type=Path, help="an image folder to take the batch from")
    parser.add_argument("--epoch", type=Path, help="an IDX folder to train a whole epoch on")
    parser.add_argument("--card-in-use", type=int, default=0, help="bytes held by other programs")
    parser.add_argument("--trace-only", action="store_true", help="generate no code: to rehearse")
    options = parser.parse_args()

    if options.trace_only:
        torch.compiler.set_stance(force_backend="eager")
    torch.manual_seed(0)
    torch.set_flush_denormal(True)  # before the threads start, so that they inherit it
    torch.set_num_threads(options.threads)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    model = read_model(options.model) | {"timesteps": options.timesteps}
    if options.model.stem in LIBRARY_MODELS:
        model["library_model"] = options.model.stem
    try:
        (whole_epoch if options.epoch else time_steps)(model, options)
    except torch.cuda.OutOfMemoryError:
        report(out_of_memory=True)


if __name__ == "__main__":
    main()
