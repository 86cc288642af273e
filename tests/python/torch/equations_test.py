"""Random equations, against PyTorch's autograd in float64."""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import random_equations
import spikefit
import torch
from harness import ONE_MACHINE, slow
from judging import emulator
from random_equations import Interpreter, compare, distances, random_case
from spikefit._library import describe, library
from torch import nn

HAS_MPI = describe(library.sfit_world_describe, "sfit_world_info", None).built


class AsModule(nn.Module):
    """A random model's neuron, as a module that the converter has to trace."""

    def __init__(self, layer, data):
        super().__init__()
        self.interpreter = Interpreter(layer)
        self.cell, self.back = nn.Module(), nn.Module()
        for key, values in data.items():
            owner, _, role = key.partition(".")
            if owner in ("cell", "back"):
                getattr(self, owner).register_parameter(role, nn.Parameter(torch.tensor(values)))

    def forward(self, x):
        return self.interpreter.run(dict(self.named_parameters()), [x])


class RandomEquations(unittest.TestCase):
    def setUp(self):
        torch.set_num_threads(1)

    def under_every_plan(self, seeds):
        blocks = []
        for seed in seeds:
            with self.subTest(seed=seed):
                for plan in compare(seed):
                    blocks += [(plan.timesteps, block) for block in plan.blocks]
        self.assertTrue(
            any(block["tile_samples"] < random_equations.SAMPLES for _, block in blocks)
        )
        self.assertTrue(any(block["chunk_steps"] < steps for steps, block in blocks))

    def in_a_process(self, launcher, device, seeds, **environment):
        words = [*launcher, sys.executable, random_equations.__file__, device, *map(str, seeds)]
        done = subprocess.run(
            words,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            check=False,
            timeout=3000,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        self.assertIn(f"agrees: {seeds[-1]}", done.stdout)

    def through_the_converter(self, seeds):
        traced = 0
        for seed in seeds:
            model, data, _ = random_case(seed)
            (layer,) = (own for own in model["layers"] if own["type"] == "neuron")
            if len(layer["inputs"]) == 1 and model["timesteps"] > 1:
                with self.subTest(seed=seed):
                    self.trace(model, layer, data)
                traced += 1
        self.assertGreater(traced, len(seeds) // 3)

    def trace(self, model, layer, data):
        (frame,) = (own.shape for own in spikefit.Model(model).layers if own.name == "cell")
        module, judge = nn.Sequential(AsModule(layer, data)), AsModule(layer, data).double()
        judge.interpreter.measures = True
        generator = torch.Generator().manual_seed(0)
        for _ in range(50):
            x = torch.randn(model["timesteps"], 2, *frame, generator=generator)
            judge.interpreter.margin = 1
            judge(x.double())
            if judge.interpreter.margin > 10 * random_equations.MARGIN:
                break
        net = spikefit.compile(module, x, time_axis=0, check=False)
        given, found = torch.randn(x.shape, generator=generator), []
        for own, inputs in [(net, x.clone()), (judge, x.double())]:
            output = own(inputs.requires_grad_())
            sources = [inputs, *own.parameters()]
            gradients = torch.autograd.grad((output * given).sum(), sources, materialize_grads=True)
            found.append(dict(enumerate(t.detach().numpy() for t in (output, *gradients))))
        self.assertLess(max(distances(*found).values()), random_equations.PARITY, layer)

    def test_a_few_under_every_plan(self):
        self.under_every_plan(range(12))

    def test_a_few_through_the_converter(self):
        self.through_the_converter(range(3))

    @slow
    def test_many_under_every_plan(self):
        self.under_every_plan(range(12, 300))

    @slow
    def test_many_through_the_converter(self):
        self.through_the_converter(range(3, 60))

    @slow
    @unittest.skipUnless(HAS_MPI, "needs MPI")
    def test_on_three_ranks(self):
        mpirun = os.environ.get("SPIKEFIT_MPIRUN") or "mpirun"
        launcher = [mpirun, "-n", "3", "--oversubscribe", "--bind-to", "none"]
        self.in_a_process(launcher, "cpu", range(300, 340), **ONE_MACHINE)

    @slow
    def test_on_the_emulator(self):
        if not emulator().exists():
            self.skipTest("needs the emulator")
        with tempfile.TemporaryDirectory() as build:
            Path(build, "src").mkdir()
            Path(build, "src/libspikefit.so.0").symlink_to(emulator())
            # The emulator's thread-local storage must be there when the process starts.
            self.in_a_process(
                [], "cuda", range(400, 440), SPIKEFIT_BUILD=build, LD_PRELOAD=str(emulator())
            )
