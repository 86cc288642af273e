"""The judge of spikefit.compile: the same module, uncompiled, in float64."""

import copy
import math
import os
import unittest
import warnings

import snntorch as snn
import spikefit
import torch
from networks import CLASSES, STEPS
from spikefit_convert.values import tensors_in
from spikingjelly.activation_based import base

PARITY = 2e-4
IMAGES, FRAMES = (5, 2, 6, 6), (STEPS, 5, 2, 6, 6)

# tools/gpu-check names the card, and then every tensor that a test makes is there.
DEVICE = os.environ.get("SPIKEFIT_TEST_DEVICE")
if DEVICE:
    torch.set_default_device(DEVICE)
    torch.backends.cudnn.allow_tf32 = False


def reset(net):
    for module in net.modules():
        if isinstance(module, base.MemoryModule):
            module.reset()
        elif isinstance(module, snn.SpikingNeuron):
            module.reset_mem()


def in_float64(module):
    """A copy. snnTorch's spikes are float32 whatever goes in, so every layer's input is cast."""
    reset(module)
    judge = copy.deepcopy(module).double()
    for part in judge.modules():
        if next(part.children(), None) is None:
            part.register_forward_pre_hook(lambda _, args: (args[0].double(), *args[1:]))
    return judge


def labels_for(samples):
    return torch.arange(samples) % CLASSES


def weighted(results, _=None):
    """A loss that reads every element of every result, each with a weight of its own."""
    tensors = tensors_in(results)
    weights = (torch.arange(t.numel(), device=t.device).view(t.shape).cos() for t in tensors)
    return sum((t * weight).sum() / len(t) for t, weight in zip(tensors, weights, strict=True))


class Case(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        torch.set_num_threads(1)
        snn.SpikingNeuron.init()  # forgets earlier tests' neurons, which every reset would visit
        self.enterContext(warnings.catch_warnings())
        warnings.filterwarnings("error", ".*(compared|anew)")

    def compiled(self, module, shape, **options):
        """Returns the compiled module and its judge."""
        judge = in_float64(module)
        options.setdefault("check", False)
        return spikefit.compile(module, torch.empty(shape), **options), judge

    def assert_near(self, ours, theirs, what, start=0.0):
        """The parity measure."""
        self.assertEqual((what, ours.shape), (what, theirs.shape))
        theirs = theirs.detach().double()
        scale = float((theirs - start).norm()) + 1e-3 * math.sqrt(theirs.numel())
        self.assertLessEqual(float((ours.detach() - theirs).norm()) / scale, PARITY, what)

    def assert_same_results(self, ours, theirs):
        self.assertIs(type(ours), type(theirs))
        for at, pair in enumerate(zip(tensors_in(ours), tensors_in(theirs), strict=True)):
            self.assert_near(*pair, f"result {at}")

    def assert_same_gradients(self, net, judge):
        theirs = dict(judge.named_parameters())
        for key, parameter in net.named_parameters():
            self.assertEqual(parameter.grad is None, theirs[key].grad is None, key)
            if parameter.grad is not None:
                self.assert_near(parameter.grad, theirs[key].grad, f"the gradient of {key}")

    def assert_same_state(self, net, judge, start=None):
        ours, theirs = net.state_dict(), judge.state_dict()
        self.assertEqual(list(ours), list(theirs))
        for key, value in theirs.items():
            self.assert_near(ours[key], value, key, start[key] if start else 0.0)

    def step(self, net, judge, x, loss=weighted, run=None):
        """One forward and backward pass of both, compared. `run` calls the judge."""
        reset(net)
        reset(judge)
        theirs = run(judge, x.double()) if run else judge(x.double())
        ours = net(x)
        self.assert_same_results(ours, theirs)
        losses = [loss(ours, net), loss(theirs, judge)]
        self.assertAlmostEqual(losses[0].item(), losses[1].item(), delta=PARITY)
        for value in losses:
            value.backward()
        self.assert_same_gradients(net, judge)

    def train(self, net, judge, shape, loss=weighted, run=None, steps=3):
        """Compares several steps of Adam, and then a call in eval mode."""
        start = copy.deepcopy(judge.state_dict())
        optimizers = [torch.optim.Adam(m.parameters(), 0.01, eps=1e-3) for m in (net, judge)]
        for _ in range(steps):
            self.step(net, judge, torch.randn(shape), loss, run)
            self.assertTrue(any(p.grad is not None and p.grad.any() for p in net.parameters()))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        self.assert_same_state(net, judge, start)
        reset(net)
        reset(judge)
        with torch.no_grad():
            x = torch.randn(shape)
            judge.eval()
            theirs = run(judge, x.double()) if run else judge(x.double())
            self.assert_same_results(net.eval()(x), theirs)
        net.train()
        judge.train()

    def refuses(self, *words, kind=spikefit.ConversionError):
        return self.assertRaisesRegex(kind, "(?s)" + ".*".join(words))
