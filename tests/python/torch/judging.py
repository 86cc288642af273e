"""Finds inputs on which float32 can be held to float64, and runs the `spikefit` program."""

import copy
import math
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from harness import ONE_MACHINE
from spikingjelly.activation_based import neuron
from support import PARITY, reset

MARGIN = 2e-5  # between a membrane and its threshold


def distance(ours, theirs, start=0.0):
    """The parity measure."""
    theirs = theirs.detach().double()
    scale = float((theirs - start).norm()) + 1e-3 * math.sqrt(theirs.numel())
    return float((ours.detach() - theirs).norm()) / scale


class Margin:
    """Watches how near the membranes of a SpikingJelly network come to their thresholds.

    Sums of spikes may sit exactly on one, since they are exact in every precision.
    """

    def __init__(self, net):
        self.least = math.inf
        for part in net.modules():
            if isinstance(part, neuron.BaseNode):
                part.surrogate_function = copy.deepcopy(part.surrogate_function)
                part.surrogate_function.register_forward_pre_hook(self._note)

    def _note(self, _, args):
        gaps = args[0].detach().abs()
        self.least = min(self.least, float(gaps.masked_fill(gaps == 0, math.inf).min()))


@dataclass
class Step:
    """What one forward and backward pass gave, by name."""

    tensors: dict

    def worst(self, judge):
        errors = {key: distance(self.tensors[key], value) for key, value in judge.tensors.items()}
        key = max(errors, key=lambda key: math.inf if math.isnan(errors[key]) else errors[key])
        return errors[key], key


def one_step(net, x, loss):
    reset(net)
    net.zero_grad()
    results = net(x)
    results = results if isinstance(results, tuple) else (results,)
    loss(results[0]).backward()
    tensors = {f"result {at}": result.detach() for at, result in enumerate(results)}
    for key, parameter in net.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        tensors[f"the gradient of {key}"] = gradient.clone()
    return Step(tensors | {key: value.clone() for key, value in net.named_buffers()})


def verdict(net, x, loss):
    """The step in float64, or None if this input cannot tell a right result from a wrong one.

    That is so if a spike hangs on rounding, or if PyTorch's own float32 is not well within parity.
    """
    reset(net)
    judge = copy.deepcopy(net).double()
    margin = Margin(judge)
    exact = one_step(judge, x.double(), loss)
    if margin.least < MARGIN:
        return None
    return exact if one_step(copy.deepcopy(net), x, loss).worst(exact)[0] < PARITY / 4 else None


def spikefit_program(*words, ranks=1, emulated=False):
    """Returns what it did. On the emulated GPU, or else on the CPU."""
    program = os.environ.get("SPIKEFIT", "spikefit")  # a wheel's is on the path
    command = [program, *words, "--device", "cuda" if emulated else "cpu"]
    if ranks > 1:
        launcher = [os.environ.get("SPIKEFIT_MPIRUN") or "mpirun", "-n", str(ranks)]
        command = [*launcher, "--oversubscribe", "--bind-to", "none", *command]
    env = os.environ | ONE_MACHINE | ({"LD_PRELOAD": str(emulator())} if emulated else {})
    return subprocess.run(
        command, env=env, capture_output=True, text=True, check=False, timeout=600
    )


def emulator():
    return Path(os.environ["SPIKEFIT_BUILD"], "tests/cuda/libspikefit_emulated.so").resolve()
