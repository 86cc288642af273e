"""Trains each model in tests/parity/fixtures with the peers, in float64, and records the result.

    python tools/peers/make_fixtures.py [CASE...]

To add a case, put a small model file there and run this. CASE.safetensors then holds

    seed                               for sfit_net_options: it decides dropout and input spikes
    initial/NAME, final/NAME           every tensor, before and after training
    train/K/inputs                     batch K, from 0, with its answers and lengths
    train/K/more_follow                if the batch is not the last of its update
    train/K/{loss,classes}             what that batch gave
    train/K/firing_rates               for each layer
    train/K/gradient_norms             for each layer, if an update follows
    train/K/learning_rate              if the model has a schedule; an epoch is two updates
    eval/...                           one more batch, for the final weights in eval mode
    eval/{position,outputs}            the samples said to come before it, and what the loss read
    eval/{activity,places}             [layers, 3]: firing rate, synops and MACs; the labels' ranks

Whatever is drawn is rounded to float16 first, so that it is exact in every precision and small.
Words in a case's name choose its data, which otherwise has labels:

    dense       a target for each sample
    masks       a class for each pixel, or the loss's ignore_index
    stepwise    a target for each step
    lengths     sequences of different lengths, padded with NaN
    coarse      a margin wide enough for 16 bits, which only a tiny net can keep
"""

import argparse
import functools
import math
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from activity import Activity
from draws import Draws, SpikefitDropout
from margins import Margins, lead
from model_file import ROOT, Spec, batch_shape, encoding, read_model, targets_input
from network import Network, Norm, Values
from neurons import peer_neuron
from plain import plain_neuron
from safetensors.torch import save_file
from torch import Tensor, nn
from training import (
    FIXED_LOSSES,
    class_scores,
    clip_gradients,
    loss_of,
    make_optimizer,
    make_scheduler,
    penalty_of,
    weight_of,
)

FIXTURES = ROOT / "tests" / "parity" / "fixtures"

FIRING_RATES = (0.02, 0.9)
LEAST_GRADIENT = 1e-4
# PyTorch itself must pass with room to spare, or the case would only measure rounding. These are
# a quarter of the tolerances in tests/parity.
PYTORCH_SCORES = {torch.float32: 5e-5, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
SEEDS = 20
DRAWS = 20_000
EPOCH_STEPS = 2
EVAL_POSITION = 11


@dataclass(frozen=True)
class Recipe:
    words: tuple[str, ...]
    margin: float
    updates: tuple[tuple[int, ...], ...]  # the sizes of each one's batches
    eval_batch: int
    precisions: tuple[torch.dtype, ...]


def recipe_for(name: str, model: Spec) -> Recipe:
    words = tuple(name.split("_"))
    coarse = "coarse" in words
    sizes = (3, 3, 2) if coarse else (5, 5, 5, 5, 5, 3) if "schedule" in model else (5, 5, 5, 3)
    # A step's batches differ in size, and the last step has fewer of them.
    count = model["optimizer"].get("accumulate", 1)
    updates = [tuple(2 + (n - 2 + i) % (sizes[0] - 1) for i in range(count)) for n in sizes]
    updates[-1] = updates[-1][: max(count - 1, 1)]
    if coarse:
        return Recipe(words, 2.5e-2, tuple(updates), 2, tuple(PYTORCH_SCORES))
    return Recipe(words, 2e-5, tuple(updates), 4, (torch.float32,))


class UnsuitableError(Exception):
    """This seed gives a case that is fragile, or that leaves part of the model untested."""


def copy_of(weights: Values) -> Values:
    return {name: tensor.clone() for name, tensor in weights.items()}


def with_prefix(prefix: str, values: Values, dtype: torch.dtype) -> Values:
    return {f"{prefix}/{name}": tensor.to(dtype) for name, tensor in values.items()}


class Run:
    """One network in training, in one precision. 16 bits means autocast."""

    def __init__(
        self, model: Spec, recipe: Recipe, seed: int, dtype: torch.dtype, plain: bool = False
    ) -> None:
        self.model, self.recipe, self.draws = model, recipe, Draws(seed)
        dropout = functools.partial(SpikefitDropout, draws=self.draws)
        neuron = plain_neuron if plain else peer_neuron
        self.network = Network(model, neuron, dropout, self.draws.spikes)
        self.dtype = torch.promote_types(dtype, torch.float32)
        self.network.to(self.dtype)
        self.autocast = dtype if dtype != self.dtype else None
        self.optimizer = make_optimizer(model, self.network)
        self.scheduler = make_scheduler(model, self.optimizer, EPOCH_STEPS, len(recipe.updates))
        self.activity = Activity(self.network)
        self.clipped = False
        self.step_weight = 0.0

    def forward(self, batch: Values) -> tuple[Tensor, Tensor]:
        self.activity.clear()
        with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
            outputs = self.network(batch["inputs"].to(self.dtype), batch.get("lengths"))
        loss = loss_of(self.model, outputs.to(self.dtype), batch)
        if self.network.training and "firing_rate" in self.model["loss"]:
            loss = loss + penalty_of(self.model, self.activity.rates())
        return outputs.to(self.dtype), loss

    def backward(self, loss: Tensor, batch: Values) -> None:
        """After a step's last batch, the gradient is that of the weighted mean of its batches."""
        samples = sum(self.recipe.updates[self.draws.training_step])
        weight = weight_of(self.model, batch)
        (loss * (weight / samples)).backward()
        self.step_weight += weight
        self.draws.first_sample += len(batch["inputs"])
        if self.draws.first_sample == samples:
            for parameter in self.network.parameters():
                if parameter.grad is not None:
                    parameter.grad *= samples / self.step_weight
            self.step_weight = 0.0

    def update(self) -> None:
        norm = clip_gradients(self.model, self.network)
        self.clipped |= norm is not None and float(norm) > self.model["optimizer"]["clip_norm"]
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.draws.training_step += 1
        self.draws.first_sample = 0

    def end_training(self) -> None:
        self.network.eval()
        self.draws.seed, self.draws.training_step, self.draws.first_sample = 0, 0, EVAL_POSITION


def draw_targets(run: Run, samples: int) -> Tensor:
    """Probabilities do not quite add up to 1, which PyTorch allows."""
    time = [run.model["timesteps"]] if "stepwise" in run.recipe.words else []
    targets = torch.randn(samples, *time, *run.network.output_shape)
    if run.model["loss"].get("type") == "mse":
        return targets / 2
    return (2 * targets).softmax(dim=1 + len(time)) * (0.8 + 0.4 * torch.rand_like(targets))


def draw_masks(run: Run, samples: int) -> Tensor:
    """The samples differ in how much of them is ignored, and the second is so altogether."""
    classes, *pixels = run.network.output_shape
    masks = torch.randint(classes, (samples, *pixels), dtype=torch.int32)
    if "ignore_index" in run.model["loss"]:
        ignored = torch.rand(masks.shape) < 0.6 * torch.rand(samples, *[1] * len(pixels))
        ignored[1] = True
        masks[ignored] = run.model["loss"]["ignore_index"]
        masks[0].view(-1)[0] = classes - 1  # PyTorch gives NaN for a batch with no class in it
    return masks


def pad_with_nan(run: Run, batch: Values) -> None:
    """Updates take turns: one sample reaches the last step, two do, or none."""
    steps, samples = run.model["timesteps"], len(batch["inputs"])
    lengths = torch.randint(1, steps, (samples,), dtype=torch.int32)
    lengths[torch.randperm(samples)[: (run.draws.training_step + 1) % 3]] = steps
    batch["lengths"] = lengths
    for key in ("inputs", "targets") if "stepwise" in run.recipe.words else ("inputs",):
        batch[key][torch.arange(steps) >= lengths[:, None]] = math.nan


def draw_batch(run: Run, samples: int) -> Values:
    inputs = torch.randn(batch_shape(run.model, samples)) + 0.25
    batch = {"inputs": (inputs.clamp(0, 1) if encoding(run.model) == "rate" else inputs).half()}
    if {"dense", "stepwise"} & {*run.recipe.words}:
        batch["targets"] = draw_targets(run, samples).half()
    elif "masks" in run.recipe.words:
        batch["masks"] = draw_masks(run, samples)
    elif not targets_input(run.model):
        classes = run.model["loss"].get("num_classes", run.network.output_shape[0])
        batch["labels"] = torch.randint(classes, (samples,), dtype=torch.int32)
    if "lengths" in run.recipe.words:
        pad_with_nan(run, batch)
    return batch


def output_spread(run: Run, layer: nn.Module) -> float:
    outputs: list[Tensor] = []
    with layer.register_forward_hook(lambda _, __, y: outputs.append(y)):
        run.forward(draw_batch(run, 5))
    return float(torch.cat(outputs).square().mean().sqrt())


@torch.no_grad()
def draw_weights(run: Run) -> None:
    """Weights that make deep layers fire, and norms where no part can be left out unnoticed."""
    for layer in run.network.layers:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            layer.weight *= 1.4 / max(output_spread(run, layer), 0.05)
        elif isinstance(layer, Norm):
            layer.weight.uniform_(0.8, 1.6)
            layer.weight[1::4] *= -1
            layer.bias.uniform_(-0.1, 0.7)
    for name, tensor in run.network.weights().items():
        if name.endswith(".running_mean"):
            tensor.uniform_(-0.4, 0.4)
        elif name.endswith(".running_var"):
            tensor.uniform_(0.7, 1.9)
        tensor.copy_(tensor.half())


def firing_rates(run: Run, margins: Margins) -> Tensor:
    rates = margins.firing_rates()
    for name, rate in rates.items():
        if not FIRING_RATES[0] <= rate <= FIRING_RATES[1]:
            raise UnsuitableError(f"layer {name} fires at a rate of {rate:.3f}")
    return torch.tensor([rates.get(spec["name"], 0.0) for spec in run.network.specs]).float()


def expects_gradient(key: str, parameter: Tensor) -> bool:
    """A bias that a norm follows has no true gradient, nor has a decay that snnTorch clamps."""
    clamped = key.endswith(("beta", "alpha")) and not 0 <= parameter <= 1
    return parameter.requires_grad and key != "bias" and not clamped


def gradient_norms(network: Network) -> Tensor:
    norms = []
    for spec, layer in zip(network.specs, network.layers, strict=True):
        own = {k: float(p.grad.norm()) for k, p in layer.named_parameters() if p.grad is not None}
        for key, parameter in layer.named_parameters():
            if expects_gradient(key, parameter) and own.get(key, 0) < LEAST_GRADIENT:
                raise UnsuitableError(f"{key} of layer {spec['name']} gets no gradient")
        norms.append(math.hypot(*own.values()))
    return torch.tensor(norms).float()


def find_batch(run: Run, margins: Margins, samples: int) -> tuple[Values, Tensor, Tensor]:
    """Draws batches until one keeps the margin. Returns its record, outputs and loss."""
    before = copy_of(run.network.weights())
    for _ in range(DRAWS):
        batch = draw_batch(run, samples)
        margins.clear()
        outputs, loss = run.forward(batch)
        margins.see_outputs(outputs.detach(), batch)
        scores = class_scores(run.model, outputs.detach(), batch)
        predicts_masks = "masks" in batch and "coarse" not in run.recipe.words
        if min(margins.least, lead(scores, 1) if predicts_masks else math.inf) >= run.recipe.margin:
            batch["firing_rates"] = firing_rates(run, margins)
            batch["loss"] = loss.detach().float().reshape(1)
            if outputs.dim() == 3 or predicts_masks:
                batch["classes"] = scores.argmax(dim=1).int()
            return batch, outputs, loss
        run.network.load_weights(before)  # the running statistics have moved
    raise UnsuitableError(f"no batch in {DRAWS} keeps the margin")


def record_update(run: Run, margins: Margins, sizes: tuple[int, ...]) -> list[Values]:
    batches = []
    for samples in sizes:
        batch, _, loss = find_batch(run, margins, samples)
        run.backward(loss, batch)
        if "schedule" in run.model:
            batch["learning_rate"] = torch.tensor([run.optimizer.param_groups[0]["lr"]]).float()
        batches.append(batch)
    for batch in batches[:-1]:
        batch["more_follow"] = torch.ones(1, dtype=torch.int32)
    batches[-1]["gradient_norms"] = gradient_norms(run.network)
    run.update()
    return batches


def record_figures(run: Run, batch: Values, outputs: Tensor) -> None:
    """Of the forward pass that was run last."""
    rates, samples = run.activity.rates(), len(batch["inputs"])
    rows = [
        [float(rates[name].detach()) if name in rates else 0.0]
        + [count / samples for count in run.activity.operations(name)]
        for name in (spec["name"] for spec in run.network.specs)
    ]
    batch["activity"] = torch.tensor(rows).float()
    if "labels" in batch:
        order = class_scores(run.model, outputs, batch).argsort(dim=1, descending=True, stable=True)
        batch["places"] = (order == batch["labels"][:, None]).int().argmax(dim=1).int()


def parity_score(ours: Tensor, peer: Tensor, initial: Tensor) -> float:
    floor = 1e-3 * math.sqrt(peer.numel())
    return float((ours - peer).norm() / ((peer - initial).norm() + floor))


def score_run(run: Run, batches: list[Values], initial: Values, final: Values) -> float:
    """Trains `run` on the recorded batches and returns its worst tensor's score."""
    run.network.load_weights(initial)
    for batch in batches:
        run.backward(run.forward(batch)[1], batch)
        if "more_follow" not in batch:
            run.update()
    weights = run.network.weights()
    return max(parity_score(weights[name], final[name], initial[name]) for name in final)


def record(model: Spec, recipe: Recipe, seed: int) -> tuple[Values, str]:
    """The fixture's tensors, and how PyTorch's lower precisions score against them."""
    torch.manual_seed(seed)
    run = Run(model, recipe, seed, torch.float64)
    draw_weights(run)
    initial = copy_of(run.network.weights())
    margins = Margins(run.network)
    batches = [batch for sizes in recipe.updates for batch in record_update(run, margins, sizes)]
    if model["optimizer"].get("clip_norm") and not run.clipped:
        raise UnsuitableError("no gradient is large enough to be clipped")
    final = copy_of(run.network.weights())

    run.end_training()
    evaluation, outputs, _ = find_batch(run, margins, recipe.eval_batch)
    del evaluation["firing_rates"]
    record_figures(run, evaluation, outputs.detach())
    evaluation["position"] = torch.tensor([EVAL_POSITION], dtype=torch.int32)
    evaluation["outputs"] = outputs.detach().float().contiguous()

    scores = []
    for dtype in recipe.precisions:
        # The plain neurons keep their membranes in float32 under autocast, as spikefit does.
        lower = Run(model, recipe, seed, dtype, plain=dtype != torch.float32)
        score = score_run(lower, batches, initial, final)
        scores.append(f"{dtype} scores {score:.1e}")
        if score > PYTORCH_SCORES[dtype]:
            raise UnsuitableError(scores[-1])
    plain = Run(model, recipe, seed, torch.float64, plain=True)
    if score_run(plain, batches, initial, final) > PYTORCH_SCORES[torch.float32]:
        raise SystemExit("plain.py's neurons differ from the peers'")

    tensors = {"seed": torch.tensor([seed], dtype=torch.int32)}
    tensors |= with_prefix("initial", initial, torch.float16)
    tensors |= with_prefix("final", final, torch.float32)
    parts = [(f"train/{step}", batch) for step, batch in enumerate(batches)]
    for prefix, batch in [*parts, ("eval", evaluation)]:
        tensors |= {f"{prefix}/{key}": tensor for key, tensor in batch.items()}
    return tensors, ", ".join(scores)


def write_fixture(path: Path) -> bool:
    model = read_model(path)
    model["loss"] |= FIXED_LOSSES.get(model["loss"].get("type"), {})
    recipe = recipe_for(path.stem, model)
    first_seed = zlib.crc32(path.stem.encode()) % 1_000_000
    for seed in range(first_seed, first_seed + SEEDS):
        try:
            tensors, scores = record(model, recipe, seed)
        except UnsuitableError as reason:
            print(f"{path.stem}: not seed {seed}: {reason}", flush=True)
            continue
        save_file(tensors, path.with_suffix(".safetensors"))
        print(f"{path.stem}: seed {seed}; {scores}", flush=True)
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: all")
    paths = [FIXTURES / f"{case}.json" for case in parser.parse_args().cases]
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)  # snnTorch makes tensors of beta and the threshold
    failed = [p.stem for p in paths or sorted(FIXTURES.glob("*.json")) if not write_fixture(p)]
    if failed:
        raise SystemExit(f"none of {SEEDS} seeds suits {', '.join(failed)}; change the model")


if __name__ == "__main__":
    main()
