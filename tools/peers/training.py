"""A model file's loss, optimizer and schedule, from torch.nn.functional, snnTorch and torch.optim.

A batch has `inputs`, perhaps `lengths`, and `labels`, `masks` or `targets` unless the loss reads
the input.
"""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from importlib import import_module

import torch
from model_file import Spec, arguments, targets_input
from network import Values
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import lr_scheduler

# `each` reduces only to predict. torch.max sends the gradient to the first of equal maxima.
REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "last": lambda outputs: outputs[:, -1],
    "mean": lambda outputs: outputs.mean(dim=1),
    "sum": lambda outputs: outputs.sum(dim=1),
    "max": lambda outputs: torch.max(outputs, dim=1).values,
    "each": lambda outputs: outputs.mean(dim=1),
}

# What the types that have their own way over time read, and how they reduce it to predict.
FIXED_LOSSES: dict[str, Spec] = {
    "tet": {"over_time": "each"},
    "ce_rate_loss": {"over_time": "each"},
    "ce_count_loss": {"over_time": "sum"},
    "mse_count_loss": {"over_time": "sum"},
    "ce_max_membrane_loss": {"over_time": "max", "on": "membrane"},
    "mse_membrane_loss": {"over_time": "each", "on": "membrane"},
}
ANSWERS = ("labels", "masks", "targets")

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


def cut_to_length(outputs: Tensor, batch: Values) -> Iterator[tuple[Tensor, Values]]:
    """Parts of the batch that have no padding: all of it, or else each sample on its own."""
    if "lengths" not in batch:
        yield outputs, batch
        return
    for row, length in enumerate(batch["lengths"].tolist()):
        sample: Values = {key: batch[key][row, None] for key in ANSWERS if key in batch}
        if "targets" in sample and sample["targets"].dim() == outputs.dim():
            sample["targets"] = sample["targets"][:, :length]
        sample["inputs"] = batch["inputs"][row, None, :length]
        yield outputs[row, None, :length], sample


def class_scores(model: Spec, outputs: Tensor, batch: Values) -> Tensor:
    reduce = REDUCTIONS[model["loss"]["over_time"]]
    scores = torch.cat([reduce(part) for part, _ in cut_to_length(outputs, batch)])
    classes = model["loss"].get("num_classes")
    return scores.unflatten(1, (classes, -1)).sum(dim=2) if classes else scores


def criterion(loss: Spec, x: Tensor, target: Tensor) -> Tensor:
    dense = target.is_floating_point()
    target = target.to(x.dtype) if dense else target.long()
    if loss.get("type") == "mse":
        target = target if dense else functional.one_hot(target, x.shape[1]).to(x)
        return functional.mse_loss(x, target)
    options = {key: loss[key] for key in ("label_smoothing", "ignore_index") if key in loss}
    weight = x.new_tensor(loss["weight"]) if "weight" in loss else None
    return functional.cross_entropy(x, target, weight, **options)


def is_snntorchs(loss: Spec) -> bool:
    return str(loss.get("type")).endswith("_loss")


def snntorch_loss(loss: Spec, outputs: Tensor, labels: Tensor) -> Tensor:
    options = arguments(loss, "over_time", "on", "firing_rate")
    outputs = outputs.to(torch.get_default_dtype())  # which its targets have
    if "weight" in options:
        options["weight"] = outputs.new_tensor(options["weight"])
    function = getattr(import_module("snntorch.functional"), loss["type"])(**options)
    return function(outputs.transpose(0, 1), labels.long()).sum()


def unpadded_loss(model: Spec, outputs: Tensor, batch: Values) -> Tensor:
    loss = model["loss"]
    target = batch["inputs" if targets_input(model) else next(k for k in ANSWERS if k in batch)]
    if is_snntorchs(loss):
        return snntorch_loss(loss, outputs, target)
    if loss["over_time"] != "each":
        return criterion(loss, REDUCTIONS[loss["over_time"]](outputs), target)
    targets = target.unbind(1) if target.dim() == outputs.dim() else [target] * outputs.shape[1]
    pairs = zip(outputs.unbind(1), targets, strict=True)
    each = torch.stack([criterion(loss, *pair) for pair in pairs]).mean()
    if loss.get("type") != "tet":
        return each
    lamb, means = loss.get("lamb", 1e-3), torch.full_like(outputs, loss.get("means", 1))
    return (1 - lamb) * each + lamb * functional.mse_loss(outputs, means)


def weight_of(model: Spec, batch: Values) -> float:
    """What the loss of a batch is a mean over, in samples. A mean of batches weighs them by it."""
    loss, answers = model["loss"], batch.get("labels", batch.get("masks"))
    if answers is None or is_snntorchs(loss):
        return len(batch["inputs"])
    counted = answers[answers != loss.get("ignore_index", -100)].tolist()
    total = sum(loss["weight"][c] for c in counted) if "weight" in loss else len(counted)
    return total / answers[0].numel()


def loss_of(model: Spec, outputs: Tensor, batch: Values) -> Tensor:
    if "lengths" not in batch:
        return unpadded_loss(model, outputs, batch)
    parts = [(weight_of(model, part), x, part) for x, part in cut_to_length(outputs, batch)]
    losses = [weight * unpadded_loss(model, x, part) for weight, x, part in parts if weight]
    return torch.stack(losses).sum() / weight_of(model, batch)


def is_taken(name: str, patterns: str | list[str]) -> bool:
    listed = [patterns] if isinstance(patterns, str) else patterns
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in listed)


def penalty_of(model: Spec, rates: Values) -> Tensor:
    penalty = model["loss"]["firing_rate"]
    chosen = [rate for name, rate in rates.items() if is_taken(name, penalty.get("layers", "*"))]
    terms = torch.stack(chosen)
    if "target" in penalty:
        terms = (terms - penalty["target"]) ** 2
    return penalty["weight"] * terms.sum()


def parameter_groups(spec: Spec, network: nn.Module) -> list[Spec]:
    """A group for each parameter, or one for all if the model treats them alike."""
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if "groups" not in spec and not spec.get("no_decay"):
        return [{"params": trained}]
    names = {tensor.data_ptr(): name for name, tensor in network.weights().items()}
    groups = []
    for parameter in trained:
        name = names[parameter.data_ptr()]
        own: Spec = next((g for g in spec.get("groups", []) if is_taken(name, g["params"])), {})
        spared = {"weight_decay": 0} if spec.get("no_decay") and parameter.dim() <= 1 else {}
        groups.append(own | spared | {"params": [parameter]})
    return groups


def make_optimizer(model: Spec, network: nn.Module, **more: bool) -> torch.optim.Optimizer:
    spec = model["optimizer"]
    options = arguments(spec, "clip_norm", "accumulate", "groups", "no_decay") | more
    return OPTIMIZERS[spec["type"]](parameter_groups(spec, network), **options)


def make_scheduler(
    model: Spec, optimizer: torch.optim.Optimizer, epoch_steps: int, total_steps: int
) -> lr_scheduler.LRScheduler:
    """To be stepped after every update."""
    spec = model.get("schedule", {})
    unit = epoch_steps if spec.get("unit", "epoch") == "epoch" else 1
    warmup = round(spec.get("warmup", 0) * unit)
    rise = lr_scheduler.LinearLR(optimizer, 1 / max(warmup, 1), total_iters=max(warmup - 1, 1))
    if spec.get("type") == "step":
        size = round(spec["step_size"] * unit)
        if size < warmup:
            raise ValueError("a step decay that begins within the warm-up is not supported")
        decay = lr_scheduler.StepLR(optimizer, size, spec.get("gamma", 0.1))
        return lr_scheduler.ChainedScheduler([rise, decay])
    if spec.get("type") == "cosine":
        length = round(spec.get("length", 0) * unit) or total_steps
        decay = lr_scheduler.CosineAnnealingLR(optimizer, length - warmup, spec.get("min_lr", 0))
        return lr_scheduler.SequentialLR(optimizer, [rise, decay], [warmup]) if warmup else decay
    return rise


def clip_gradients(model: Spec, network: nn.Module) -> Tensor | None:
    """Returns the norm before clipping, or None if the model does not clip."""
    limit = model["optimizer"].get("clip_norm")
    return torch.nn.utils.clip_grad_norm_(network.parameters(), limit) if limit else None
