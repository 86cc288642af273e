"""Random networks against PyTorch in float64. No plan can hide a mistake in lowering from this.

SPIKEFIT_GRAPHS=17,40 runs those seeds in place of the usual ones.
"""

import copy
import json
import os
import tempfile
import unittest
from pathlib import Path

import spikefit
import torch
from harness import slow
from judging import Step, emulator, one_step, spikefit_program, verdict
from random_graphs import CLASSES, PIECES, RandomGraph
from safetensors.torch import load_file, save_file
from spikefit._library import describe, library
from spikefit_convert import convert
from support import PARITY, Case

ATTEMPTS = 6  # to find an input that keeps a margin
RATE = 1024.0  # of the one step of SGD from which the program's gradients are read


def targets_for(samples):
    return torch.arange(samples * CLASSES).view(samples, CLASSES).cos()


def mse(scores):
    return (scores.mean(0) - targets_for(scores.shape[1])).square().mean()


def each_step(scores):
    return (scores * torch.arange(scores.numel()).view(scores.shape).cos()).mean()


def through_bfloat16(_, __, output):
    return output + (output.bfloat16().double() - output).detach()


def overall_error(ours, theirs):
    keys = [key for key in theirs.tensors if key.startswith(("result", "the gradient"))]
    a, b = (torch.cat([step.tensors[key].flatten() for key in keys]) for step in (ours, theirs))
    return float((a - b).norm() / b.norm())


class RandomGraphs(Case):
    def for_seeds(self, seeds, judge, **options):
        """`judge` says whether it found an input to judge by, which nearly all seeds must."""
        if chosen := os.environ.get("SPIKEFIT_GRAPHS"):
            seeds = list(map(int, chosen.split(",")))
        unjudged = []
        for seed in seeds:
            net = RandomGraph(seed, **options)
            with self.subTest(seed=seed, pieces=net.names):
                unjudged += [] if judge(net) else [seed]
        self.assertLessEqual(len(unjudged), len(seeds) // 5, unjudged)

    def assert_parity(self, ours, exact, where):
        error, key = ours.worst(exact)
        self.assertLessEqual(error, PARITY, f"{key}, {where}")

    def compiled_step(self, net, x, **options):
        compiled = spikefit.compile(copy.deepcopy(net), x, time_axis=0, check=False, **options)
        torch.manual_seed(net.seed)  # for the same dropout masks under every plan
        return one_step(compiled, x, each_step), compiled.plan

    def under_budgets(self, net, *, all_three=False):
        for attempt in range(ATTEMPTS):
            x = torch.randn(net.shape, generator=torch.Generator().manual_seed(attempt))
            ours, least = self.compiled_step(net, x, budget="min")
            judge = copy.deepcopy(net)
            judge.masks = [value for key, value in ours.tensors.items() if "result" in key][1:]
            if exact := verdict(judge, x, each_step):
                self.assert_parity(ours, exact, "with the least memory")
                ours, roomy = self.compiled_step(net, x, budget="1GiB")
                self.assert_parity(ours, exact, "with room")
                if all_three:
                    between = (least.peak_bytes + roomy.peak_bytes) // 2
                    ours, _ = self.compiled_step(net, x, budget=between, threads=1)
                    self.assert_parity(ours, exact, f"in {between} bytes")
                    ours, _ = self.compiled_step(net, x, budget="min", threads=3)
                    self.assert_parity(ours, exact, "on three threads")
                return True
        return False

    def by_the_program(self, net, *flags, **where):
        inputs = (torch.randn(net.shape) for _ in range(ATTEMPTS))
        x, exact = next(((x, v) for x in inputs if (v := verdict(net, x, mse))), (None, None))
        if exact is None:
            return False
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        settings = {"loss": {"type": "mse"}, "optimizer": {"type": "sgd", "lr": RATE}}
        files = convert(net, x, folder, time_axis=0, settings=settings, check=False)
        data = {"inputs": x.transpose(0, 1).contiguous(), "targets": targets_for(x.shape[1])}
        save_file(data, folder / "data")
        words = ["train", files.model_path, "--weights", files.weights_path, "--steps=1"]
        words += ["--data", folder / "data", "--out", folder / "run", f"--batch={x.shape[1]}"]
        done = spikefit_program(*words, "--threads=1", "--no-shuffle", *flags, **where)
        self.assertEqual(done.returncode, 0, done.stderr)
        after = load_file(folder / "run/model.safetensors")
        ours = {key: after[key] for key in exact.tensors if "running_" in key}
        for key, before in net.named_parameters():
            ours[f"the gradient of {key}"] = (before - after.get(key, before)) / RATE
        self.assert_parity(Step(ours), Step({key: exact.tensors[key] for key in ours}), flags)
        loss = json.loads((folder / "run/metrics.jsonl").read_text().splitlines()[0])["loss"]
        self.assertAlmostEqual(loss, float(mse(exact.tensors["result 0"])), delta=PARITY)
        return True

    def test_every_piece_under_two_budgets(self):
        self.for_seeds(range(len(PIECES)), self.under_budgets, masks=[])

    @slow
    def test_many_under_more_budgets_and_threads(self):
        seeds = range(100, 100 + 10 * len(PIECES))
        self.for_seeds(seeds, lambda net: self.under_budgets(net, all_three=True), masks=[])

    @slow
    def test_the_converters_own_check_passes_them(self):
        def converts(net):
            with tempfile.TemporaryDirectory() as folder:
                return convert(net, torch.randn(net.shape), folder, time_axis=0, threads=1)

        self.for_seeds(range(400, 400 + len(PIECES)), converts)

    @slow
    @unittest.skipUnless(
        describe(library.sfit_world_describe, "sfit_world_info", None).built,
        "this build has no MPI",
    )
    def test_on_several_ranks(self):
        def on_ranks(net):
            flags = f"--zero={net.seed % 4}", "--budget=" + ("min", "1GiB")[net.seed // 4 % 2]
            return self.by_the_program(net, *flags, ranks=2 + net.seed % 3 // 2)

        self.for_seeds(range(500, 500 + 2 * len(PIECES)), on_ranks)

    @slow
    def test_on_the_emulated_gpu(self):
        if not emulator().exists():
            self.skipTest("this build has no emulator")

        def emulated(net):
            budget = ("min", "2GiB")[net.seed // len(PIECES) % 2]
            return self.by_the_program(net, f"--budget={budget}", "--precision=fp32", emulated=True)

        self.for_seeds(range(600, 600 + 2 * len(PIECES)), emulated)

    @slow
    def test_in_bfloat16(self):
        """Without spikes, which rounding would flip, and beside what it does to PyTorch's step."""

        def in_bfloat16(net):
            x = torch.randn(net.shape)
            exact, rounded = (copy.deepcopy(net).double() for _ in range(2))
            for part in rounded.parts:
                part.register_forward_hook(through_bfloat16)
            for weight in (own for own in rounded.parameters() if own.dim() > 1):
                weight.data = weight.data.bfloat16().double()  # as bf16's dot product takes them
            exact, rounded = (one_step(judge, x.double(), each_step) for judge in (exact, rounded))
            allowed = 0.02 + 4 * overall_error(rounded, exact)
            for budget in ("min", "1GiB"):
                ours, _ = self.compiled_step(net, x, budget=budget, precision="bf16")
                self.assertLess(overall_error(ours, exact), allowed, budget)
            return allowed < 0.2

        self.for_seeds(range(700, 700 + 2 * len(PIECES)), in_bfloat16, spikes=False)
