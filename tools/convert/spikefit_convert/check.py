"""Runs the `spikefit` program on what was converted, and compares it with the module.

Rounding can tip a membrane over its threshold, and one such spike changes all that follows. So the
forward pass is compared layer by layer, with each of the module's layers given spikefit's spikes.
"""

import json
import math
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from .agreement import (
    MOST_SAMPLES,
    WATCHED,
    Agreement,
    Tensors,
    compact,
    compare_steps,
    count_flips,
    each_piece,
    jittered,
    note_overflows,
    output_error,
    sparse_noise,
    without_flips,
)
from .graph import ConversionError, Fields
from .network import Network
from .pieces import ModuleSide, Piece, return_freed_memory
from .program import Scratch
from .standins import NeedsValues
from .weights import save_weights

MODEL, WEIGHTS = "model.json", "weights.safetensors"
IN_EVAL = "in eval mode "
LEARNING_RATE = 2.0**20  # so that the update is not lost in the weight's rounding
LEAN = 1e4  # a sparse target's size, beside which the loss on the other elements is nothing


@dataclass
class Checker:
    program: str
    scratch: Scratch
    network: Network
    model: Fields
    example: Tensor  # [samples, perhaps steps, ...frame]
    over_time: str | None  # None if the module gives every step
    threads: int | None

    def check(self, budget: int) -> Agreement:
        agreement = Agreement(0.0, 0, 0, None)
        errors, checked, silent = [], [], list[str]()
        for piece, with_gradients in each_piece(self.network, budget):
            self._write(piece)
            silent += self._compare_forward(piece, agreement)
            if with_gradients and any(tensor.requires_grad for tensor in piece.tensors.values()):
                errors.append(self._compare_training(piece))
            checked += piece.nodes if with_gradients else []
        if errors and None not in errors and checked == self.network.nodes:
            agreement.gradient_error = max(error or 0.0 for error in errors)
        if silent:
            self.network.notes.append(
                f"in eval mode the example makes no spike in {', '.join(silent)}, so the forward "
                "check says little there"
            )
        return agreement

    def _inputs(self, piece: Piece) -> Tensor:
        """The example for the first piece, and noise for the others."""
        if piece.source is self.network.input:
            return self.example[: self.network.samples or piece.samples(len(self.example))]
        samples = self.network.samples or piece.samples(MOST_SAMPLES)
        shape = (samples, self.network.timesteps, *piece.source.shape)
        return torch.randn(shape, generator=torch.Generator().manual_seed(0))

    # ---- spikefit's side -----------------------------------------------------------------------

    def _write(self, piece: Piece) -> None:
        model = self.model | {"layers": piece.layers(self.model["layers"])}
        is_first = piece.source is self.network.input
        if not (is_first and piece.is_last):
            loss = model["loss"] | {"target": "data"} if piece.is_last else {"type": "mse"}
            model |= {"loss": loss, "augment": {}}
        if not is_first or model["input"]["encoding"] == "rate":  # the module is given the spikes
            model["input"] = {"shape": list(piece.source.shape), "encoding": "sequence"}
        text = json.dumps(model)
        (self.scratch.path / "piece.json").write_text(text, encoding="utf-8")
        save_weights(piece.tensors, self.scratch.path / "piece.safetensors", text)

    def _spikefit(self, piece: Piece, command: str, data: Tensors, *flags: str | Path) -> None:
        return_freed_memory()
        folder, inputs = self.scratch.path, data["inputs"]
        is_direct = (
            piece.source is self.network.input and self.model["input"]["encoding"] == "direct"
        )
        if is_direct and self.network.runner.has_time:
            data = data | {"inputs": inputs[:, 0]}
        save_file({key: value.contiguous() for key, value in data.items()}, folder / "data")
        words = [folder / "piece.json", "--data", folder / "data", f"--batch={len(inputs)}", *flags]
        words += ["--weights", folder / "piece.safetensors"]
        words += [f"--threads={self.threads}"] if self.threads else []
        self.scratch.run(self.program, command, *words)

    def _predict(self, piece: Piece, inputs: Tensor, *flags: str) -> Tensor:
        path = self.scratch.path / "outputs.safetensors"
        self._spikefit(piece, "predict", {"inputs": inputs}, "--out", path, *flags)
        outputs = load_file(path)["outputs"]
        path.unlink()
        return outputs

    def _our_step(self, piece: Piece, inputs: Tensor, targets: Tensor) -> Tensors:
        loss = {"type": "mse", "over_time": (piece.is_last and self.over_time) or "mean"}
        loss["on"] = self.model["loss"]["on"] if piece.is_last else "output"
        settings = [f"loss={json.dumps(loss)}", f"truncate={self.network.timesteps}", "schedule={}"]
        settings += [f"optimizer={json.dumps({'type': 'sgd', 'lr': LEARNING_RATE})}", "augment={}"]
        out = self.scratch.path / "step"
        flags = [*(f"--set={setting}" for setting in settings), "--steps=1", "--no-shuffle"]
        self._spikefit(piece, "train", {"inputs": inputs, "targets": targets}, "--out", out, *flags)
        after = load_file(out / "model.safetensors")
        shutil.rmtree(out)
        for key, tensor in piece.tensors.items():
            after[key] = after[key].reshape(tensor.shape)
            if tensor.requires_grad:
                after[key].sub_(tensor.detach()).div_(-LEARNING_RATE)
        return after

    # ---- Forward -------------------------------------------------------------------------------

    def _compare_forward(self, piece: Piece, agreement: Agreement) -> list[str]:
        """Returns the layers that made no spike."""
        side = ModuleSide(self.network, piece, self._inputs(piece))
        for node in (node for node in piece.nodes if node.spikes):
            spikes = self._predict(piece, side.inputs, f"--layer={node.name}")
            side.spikes[node.name] = compact(spikes)
            del spikes
        try:
            run = side.run(replace(self.network.runner, training=False), {}, with_gradients=False)
            run.tracer.read_results([run.results])
        except (ConversionError, NeedsValues) as problem:
            raise ConversionError(
                f"{IN_EVAL}the module computes something else: {problem}"
            ) from None
        agreement.flipped += count_flips(side, IN_EVAL)
        agreement.spikes += sum(int(spikes.count_nonzero()) for spikes in side.spikes.values())
        ours = self._predict(piece, side.inputs)
        pairs = self._result_pair(side, run.results, ours) if piece.is_last else side.paired(ours)
        agreement.output_error = max(agreement.output_error, output_error(pairs, IN_EVAL))
        is_first = piece.source is self.network.input
        return [name for name, spikes in side.spikes.items() if is_first and not spikes.any()]

    def _result_pair(
        self, side: ModuleSide, theirs: Tensor, ours: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        (result,) = self.network.results
        ours = result.layout.arrange(ours)
        if ours.shape != theirs.shape:
            raise ConversionError(f"{IN_EVAL}the module returns another shape than in training")
        yield theirs, without_flips(side, result, theirs, ours)

    # ---- One step of training ------------------------------------------------------------------

    def _their_step(self, piece: Piece, inputs: Tensor, targets: Tensor, shaken: bool) -> Tensors:
        side = ModuleSide(self.network, piece, inputs, shaken=shaken)
        run = side.run(self.network.runner, jittered(piece.tensors) if shaken else {})
        if piece.is_last:
            layout = self.network.results[0].layout
            output = run.tracer.standins.actual(run.results)
            mean = output.reshape(layout.outer, len(inputs), -1, targets[0].numel()).mean((0, 2))
        else:
            parts = [(frames.rows, frames.gathered(part)) for frames, part in side.output]
            mean = torch.zeros_like(targets.flatten(1))
            for rows, part in parts:
                samples = torch.tensor([row.sample for row in rows])
                mean = mean.index_add(0, samples, part, alpha=1 / self.network.timesteps)
            del parts
            side.output.clear()
        loss = (mean - targets.flatten(1)).square().mean()
        trained = {key: tensor for key, tensor in piece.tensors.items() if tensor.requires_grad}
        gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        note_overflows(side)
        values = {k: run.tracer.standins.actual(t).detach() for k, t in piece.tensors.items()}
        return values | dict(zip(trained, gradients, strict=True))

    def _compare_training(self, piece: Piece) -> float | None:
        generator = torch.Generator().manual_seed(0)

        def attempt(number: int) -> tuple[Tensors, Tensors, Callable[[], Tensors]]:
            inputs = self._inputs(piece)
            if number:  # a flat background makes ties in a max pool, which rounding decides
                is_direct = (
                    self.model["input"]["encoding"] == "direct"
                    and piece.source is self.network.input
                )
                first = inputs[:, :1] if is_direct and self.network.runner.has_time else inputs
                noise = torch.randn(first.shape, generator=generator) * inputs.abs().mean()
                inputs = inputs + noise * number / 4
            shape = (len(inputs), *piece.nodes[-1].shape)
            targets = sparse_noise(shape, generator).mul_(LEAN if math.prod(shape) > WATCHED else 1)
            theirs = self._their_step(piece, inputs, targets, shaken=False)
            ours = self._our_step(piece, inputs, targets)
            return ours, theirs, lambda: self._their_step(piece, inputs, targets, shaken=True)

        return compare_steps(self.network, piece, attempt, 1e-4 / LEARNING_RATE)
