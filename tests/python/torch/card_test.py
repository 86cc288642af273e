"""spikefit.compile on a GPU, with tensors that are moved there as users move them."""

import copy
import unittest

import spikefit
import torch
from networks import Residual, SnnTorchNet
from support import DEVICE, FRAMES, IMAGES, Case, in_float64, reset, weighted
from torch import nn

MIB = 1 << 20


def wide_net():
    """Its activations take about 900 MiB in PyTorch at batch 16."""
    module = SnnTorchNet()
    module.steps = 16
    module.features[0], module.features[1] = nn.Conv2d(2, 64, 3, padding=1), nn.BatchNorm2d(64)
    module.fc = nn.Linear(64 * 24 * 24, module.fc.out_features)
    return module


@unittest.skipUnless(DEVICE == "cuda", "it needs a GPU and SPIKEFIT_TEST_DEVICE=cuda")
class OnCard(Case):
    def setUp(self):
        super().setUp()
        torch.set_default_device(None)
        self.addCleanup(torch.set_default_device, DEVICE)

    def on_card(self, module, shape, **options):
        module.cuda()
        judge = in_float64(module)
        return spikefit.compile(module, torch.empty(shape).cuda(), **options), judge

    def test_the_check_and_a_step_under_each_budget(self):
        for budget in (None, "1GiB", "min"):
            self.step(
                *self.on_card(SnnTorchNet(), IMAGES, budget=budget), torch.randn(IMAGES).cuda()
            )

    def test_a_module_that_is_moved_after_compiling(self):
        module = SnnTorchNet()
        judge = in_float64(module).cuda()
        net = spikefit.compile(module, torch.empty(IMAGES)).cuda()
        self.step(net, judge, torch.randn(IMAGES).cuda())

    def test_it_follows_the_current_stream(self):
        net, judge = self.on_card(Residual(), FRAMES, time_axis=0)
        frames, busy = torch.randn(FRAMES).cuda(), torch.randn(4096, 4096).cuda()
        for stream in (torch.cuda.Stream(), torch.cuda.current_stream(), torch.cuda.Stream()):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                late = torch.zeros_like(frames)
                for _ in range(20):
                    busy @ busy
                late += frames  # a pass that did not wait for this would see zeros
                reset(net)
                ours = net(late).clone()
                weighted(ours).backward()
                reset(judge)
                theirs = judge(frames.double())
                weighted(theirs).backward()
                self.assert_same_results(ours, theirs)
                self.assert_same_gradients(net, judge)

    def test_training_under_autocast_lowers_the_loss(self):
        halves = [torch.float16, *[torch.bfloat16] * torch.cuda.is_bf16_supported()]
        images, labels = torch.randn(IMAGES).cuda(), torch.arange(IMAGES[0]).cuda() % 4
        for dtype in halves:
            net, _ = self.on_card(SnnTorchNet(), IMAGES)
            optimizer = torch.optim.Adam(net.parameters(), 0.01, fused=True)
            scaler, losses = torch.amp.GradScaler(enabled=dtype == torch.float16), []
            for _ in range(60):
                with torch.autocast("cuda", dtype):
                    loss = nn.functional.cross_entropy(net(images)[1].mean(0), labels)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                losses.append(loss.item())
            self.assertEqual(net.plan.precision, "fp16" if dtype == torch.float16 else "bf16")
            self.assertLess(losses[-1], losses[0] / 2)

    def test_a_step_takes_its_budget_of_pytorchs_memory_at_most(self):
        budget, module, images = 256 * MIB, wide_net().cuda(), torch.randn(16, 2, 48, 48).cuda()
        plain = copy.deepcopy(module)

        def rise_in_a_step(net):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            net(images)[1].sum().backward()
            return torch.cuda.max_memory_allocated() - before

        self.assertLessEqual(
            rise_in_a_step(spikefit.compile(module, images, budget=budget)), budget
        )
        self.assertGreater(rise_in_a_step(plain), 2 * budget)
