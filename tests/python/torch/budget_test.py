"""Budgets, plans, and calls unlike the example."""

import json
import re
import subprocess
from pathlib import Path
from unittest import mock

import spikefit
import torch
from networks import STEPS, Net, Residual, SnnTorchNet, flat_net, norse_net
from spikefit._files import program
from spikingjelly.activation_based import layer, neuron
from support import FRAMES, IMAGES, Case, reset, weighted
from torch import nn


def wide_net():
    return nn.Sequential(
        layer.Conv2d(2, 16, 3, step_mode="m"),
        neuron.LIFNode(step_mode="m"),
        layer.AdaptiveAvgPool2d(1, step_mode="m"),
    )


class Budgets(Case):
    def test_a_smaller_batch_keeps_the_plan_and_anything_else_is_planned_again(self):
        net, judge = self.compiled(wide_net(), FRAMES, time_axis=0, budget="64MiB", batch=6)
        first = net.plan
        for shape, batch, timesteps in [
            ((STEPS, 1, 2, 6, 6), 6, STEPS),
            ((STEPS, 9, 2, 6, 6), 9, STEPS),
            ((7, 3, 2, 6, 6), 3, 7),
            ((STEPS, 2, 2, 9, 8), 2, STEPS),
            (FRAMES, 9, STEPS),
        ]:
            self.step(net, judge, 4 * torch.randn(shape))
            self.assertEqual(net.plan is first, batch == 6)
            self.assertEqual((net.plan.batch, net.plan.timesteps), (batch, timesteps))
            self.assertEqual(net.plan.budget_bytes, 64 << 20)

    def test_ordinary_modules_are_traced_once_for_all_batches(self):
        for make, frame, options in [
            (SnnTorchNet, (), {}),
            (Residual, (STEPS,), {"time_axis": 0}),
            (norse_net, (), {"timesteps": STEPS}),
        ]:
            net, _ = self.compiled(make(), (*frame, *IMAGES), **options)
            with mock.patch("spikefit._torch.calls.Trace", side_effect=AssertionError):
                for samples in (5, 1, 9):
                    reset(net)
                    net(torch.randn(*frame, samples, *IMAGES[1:]))

    def test_code_that_depends_on_the_batch_is_traced_for_each(self):
        fixed = Net(lambda s, x: s.fc(x.view(4, -1)), fc=nn.Linear(6, 2))
        self.step(*self.compiled(fixed, (4, 6), check=True), torch.randn(4, 6))
        net, judge = self.compiled(Net(lambda s, x: s.fc(x) / len(x), fc=nn.Linear(6, 2)), (4, 6))
        for samples in (4, 2):
            self.step(net, judge, torch.randn(samples, 6))

    def test_a_path_that_only_some_batches_take_is_found(self):
        def body(net, x):
            return (net.fc(x).relu() if len(x) > 20 else net.fc(x)).squeeze()

        net, judge = self.compiled(Net(body, fc=nn.Linear(6, 3)), (32, 6), check=True)
        for samples in (32, 8, 24, 1):
            self.step(net, judge, torch.randn(samples, 6))
        ghost = Net(
            lambda s, x: torch.cat([s.bn(part) for part in x.split(16)]), bn=nn.BatchNorm1d(6)
        )
        with self.refuses("a part of the batch"):
            spikefit.compile(ghost, torch.empty(32, 6))

    def test_what_does_not_fit_says_what_would(self):
        module, example = wide_net(), torch.empty(8, 16, 2, 32, 32)
        with self.refuses("budget=", kind=spikefit.DoesNotFit) as caught:
            spikefit.compile(module, example, time_axis=0, budget="1MiB")
        least, remedies = caught.exception.min_budget, caught.exception.remedies
        self.assertLessEqual({"budget", "batch"}, {remedy.change for remedy in remedies})
        options = {"time_axis": 0, "check": False}
        self.assertRaises(
            spikefit.DoesNotFit, spikefit.compile, module, example, budget=least - 1, **options
        )
        self.assertEqual(
            spikefit.compile(module, example, budget="min", **options).plan.peak_bytes, least
        )
        net = spikefit.compile(module, example, budget=least, **options)
        self.assertRaises(spikefit.DoesNotFit, net, torch.zeros(8, 64, 2, 32, 32))
        weighted(net(example.normal_())).backward()

    def test_there_is_no_second_copy_of_the_weights_or_their_gradients(self):
        def peak():
            return 1024 * int(
                re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
            )

        module = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8)))
        weights, x = (
            sum(parameter.nbytes for parameter in module.parameters()),
            torch.randn(4, 2048),
        )
        net = spikefit.compile(module, x, budget="min", check=False)
        for parameter in module.parameters():
            parameter.grad = torch.zeros_like(parameter)
        try:
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            self.skipTest("this kernel cannot start a process's peak afresh")
        before = peak()
        for _ in range(2):
            net(x).sum().backward()
        self.assertLess(net.plan.peak_bytes, weights / 3)
        self.assertLess(peak() - before, weights / 2)
        self.assertTrue(module[0].weight.grad.any())

    def test_min_is_the_least_for_each_plan(self):
        net, _ = self.compiled(SnnTorchNet(), IMAGES, budget="min")
        peaks = []
        for samples, is_training in ((5, True), (50, True), (5, False)):
            with torch.set_grad_enabled(is_training):
                net.train(is_training)(torch.randn(samples, *IMAGES[1:]))
            self.assertEqual(net.plan.peak_bytes, net.plan.min_peak_bytes)
            peaks.append(net.plan.peak_bytes)
        self.assertLess(peaks[2], peaks[0])
        self.assertLess(peaks[0], peaks[1])

    def test_the_default_leaves_room_for_gradients_and_two_moments(self):
        def default_on_a_card(features):
            module = nn.Sequential(nn.Linear(8192, features, device="meta"))
            return spikefit.plan(module, torch.empty(2, 8192), card="v100-32gb").budget_bytes

        weights = 4 * 8192 * 8192
        self.assertAlmostEqual(
            (default_on_a_card(1) - default_on_a_card(8192)) / weights, 4, delta=0.3
        )
        module = flat_net()
        with mock.patch("spikefit._plan._default_budget", return_value=1 << 30) as default:
            net = spikefit.compile(module, torch.empty(STEPS, 5, 6), time_axis=0, check=False)
            net(torch.randn(STEPS, 50, 6))
        default.assert_called_once()
        spare = default.call_args.kwargs["spare_bytes"]
        self.assertEqual(spare, 3 * sum(parameter.nbytes for parameter in module.parameters()))

    def test_a_plan_has_memplans_fields_and_prints_its_report(self):
        net, _ = self.compiled(Residual(), FRAMES, time_axis=0, budget="1GiB")
        memplan = program("memplan")
        printed = subprocess.check_output([memplan, "fashion", "--device=cpu", "--json"])
        self.assertLessEqual(json.loads(printed).keys() - {"command"}, set(dir(net.plan)))
        self.assertRegex(str(net.plan), r"(?s)Residual.*block\.0")

    def test_planning_needs_no_device_and_no_weights(self):
        for make, shape, options in [
            (SnnTorchNet, IMAGES, {}),
            (Residual, FRAMES, {"time_axis": 0}),
            (norse_net, IMAGES, {"timesteps": STEPS}),
        ]:
            options["budget"] = "1GiB"
            expected = self.compiled(make(), shape, **options)[0].plan
            found = spikefit.plan(make().to("meta"), torch.empty(shape, device="meta"), **options)
            self.assertEqual(
                (found.peak_bytes, found.seconds), (expected.peak_bytes, expected.seconds)
            )
        with torch.device("meta"):
            huge = nn.Sequential(
                nn.Linear(1 << 16, 1 << 16), neuron.LIFNode(), nn.Linear(1 << 16, 2)
            )
            example = torch.empty(64, 1 << 16)
            alone = spikefit.plan(huge, example, timesteps=8, card="v100-32gb", budget="1MiB")
            shared = spikefit.plan(huge, example, timesteps=8, card="v100-32gb", ranks=8)
        self.assertEqual((alone.fits, shared.fits, shared.ranks), (False, True, 8))

    def test_mistaken_arguments(self):
        module, example = flat_net(), torch.empty(STEPS, 5, 6)
        for options, words in [
            ({"budget": "lots"}, "lots"),
            ({"budget": 2}, "in bytes"),
            ({"precision": "fp8"}, "precision"),
            ({"batch": 0}, "batch"),
            ({"threads": 0}, "threads"),
        ]:
            with self.subTest(words), self.refuses(words, kind=spikefit.InvalidInput):
                spikefit.compile(module, example, time_axis=0, **options)
        with self.refuses("time_axis"):
            spikefit.compile(module, example)
        with self.refuses("timesteps is 3"):
            spikefit.compile(SnnTorchNet(), torch.empty(IMAGES), timesteps=3)
        with self.refuses("takes one tensor"):
            spikefit.compile(module, (example, example), time_axis=0)
