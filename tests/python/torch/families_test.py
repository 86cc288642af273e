"""SpikingJelly's model families as they are, and attention written another way.

Each is trained for a few steps in float64, as a compiled module, and from converted files.
"""

import copy
import json
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import spikefit
import torch
from harness import slow
from judging import MARGIN, Margin, spikefit_program
from networks import Net
from safetensors.torch import save_file
from spikefit_convert import convert, load_trained
from spikingjelly.activation_based import functional, layer, neuron
from spikingjelly.activation_based.model import (
    maxformer,
    qkformer,
    sew_resnet,
    snas_net,
    spike_driven_transformer,
    spikformer,
    spiking_vgg,
)
from support import PARITY, Case, reset
from torch import nn
from torch.nn import functional as F

UPDATES, STEPS, CLASSES = 3, 2, 5
# Adam multiplies a gradient that is only rounding, as that of a bias before a norm, by lr / eps.
ADAM = {"lr": 1e-4, "eps": 1e-3}
RESHAPING = {"reshape", "flatten", "unflatten"}


def lively(net):
    """Fresh norms leave a narrow network nearly silent, and dropout cannot be compared."""
    for part in net.modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm):
            nn.init.uniform_(part.weight, 1, 2)
            nn.init.uniform_(part.bias, 0.5, 1.5)
        elif isinstance(part, layer.Dropout):
            part.p = 0.0
    return net


def keeping_ties(judge):
    """Equal spikes give equal sums, but float64 rounds those differently from place to place."""

    def rounded(_, args):
        return args[0] + (args[0].float().double() - args[0]).detach()

    for part in judge.modules():
        if isinstance(part, nn.MaxPool2d):
            part.register_forward_pre_hook(rounded)
    return judge


def over_steps(net):
    functional.set_step_mode(net, "m")
    return Net(lambda s, x: s.net(x.expand(STEPS, *x.shape)), net=net)


def loss_of(net, x):
    reset(net)
    scores = net(x)
    scores = scores.mean(0) if scores.dim() == 3 else scores
    return F.cross_entropy(scores, torch.arange(len(x)) % CLASSES)


def update(net, optimizer, x):
    optimizer.zero_grad()
    loss = loss_of(net, x)
    loss.backward()
    optimizer.step()
    return loss.item()


class TokenAttention(nn.Module):
    """As a vision transformer is written, with the channels last and the scores first."""

    def __init__(self, width=12, heads=3):
        super().__init__()
        self.heads = heads
        self.embed = nn.Conv2d(3, width, 2, 2)
        self.position = nn.Parameter(torch.randn(1, 9, width))
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.bn, self.proj = nn.BatchNorm1d(3 * width), nn.Linear(width, width)
        self.lif, self.mixed = neuron.LIFNode(step_mode="m"), neuron.IFNode(0.3, step_mode="m")
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images):
        x = (self.embed(images).flatten(2).transpose(1, 2) + self.position).repeat(STEPS, 1, 1, 1)
        T, B, N, C = x.shape
        qkv = self.bn(self.qkv(self.norm(x)).reshape(T * B * N, -1)).view(T, B, N, -1)
        q, k, v = self.lif(qkv).reshape(T, B, N, 3, self.heads, -1).permute(3, 0, 1, 4, 2, 5)
        y = ((q @ k.transpose(-2, -1)) * 0.125) @ v
        x = x + self.proj(self.mixed(y.transpose(2, 3).reshape(T, B, N, C)))
        return self.head(x.mean(2).mean(0))


class Families(Case):
    def setUp(self):
        super().setUp()
        # The converter's check has only PyTorch's float32, which breaks a max pool's ties too.
        warnings.filterwarnings("ignore", ".*(by a millionth|makes no spike)")
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def clear_batch(self, judge, margin, shape):
        """One on which no spike hangs on rounding."""
        buffers = {key: value.clone() for key, value in judge.named_buffers()}
        for _ in range(200):
            x, margin.least = torch.randn(shape), 1.0
            with torch.no_grad():
                loss_of(judge, x.double())
            judge.load_state_dict(buffers, strict=False)
            if margin.least >= MARGIN:
                return x
        raise AssertionError("no batch keeps a margin")

    def has_parity(self, net, shape):
        """Returns how many layers of each type it was converted to."""
        judge = keeping_ties(copy.deepcopy(lively(net)).double())
        start, margin = copy.deepcopy(judge.state_dict()), Margin(judge)
        optimizer, batches, losses = torch.optim.Adam(judge.parameters(), **ADAM), [], []
        for _ in range(UPDATES):
            batches.append(self.clear_batch(judge, margin, shape))
            losses.append(update(judge, optimizer, batches[-1].double()))
        moved = [bool(parameter.grad.any()) for parameter in judge.parameters()]
        self.assertGreater(sum(moved), 0.8 * len(moved))

        for budget in ("1GiB", "min"):
            compiled = spikefit.compile(copy.deepcopy(net), batches[0], budget=budget, check=False)
            optimizer = torch.optim.Adam(compiled.parameters(), **ADAM)
            ours = [update(compiled, optimizer, x) for x in batches]
            np.testing.assert_allclose(ours, losses, rtol=0, atol=PARITY)
            self.assert_same_state(compiled, judge, start)

        settings = {"optimizer": ADAM}
        files = convert(net, batches[0], self.folder, settings=settings, threads=1)
        np.testing.assert_allclose(self.trained(files, batches), losses, rtol=0, atol=PARITY)
        load_trained(net, self.folder / "run/model.safetensors")
        for key, value in net.state_dict().items():
            if value.is_floating_point():
                self.assert_near(value, judge.state_dict()[key], key, start[key])
        return Counter(own["type"] for own in files.model["layers"])

    def trained(self, files, batches):
        """The losses."""
        labels = (torch.arange(len(batches[0])) % CLASSES).repeat(len(batches))
        save_file({"inputs": torch.cat(batches), "labels": labels}, self.folder / "data")
        words = ["train", files.model_path, "--weights", files.weights_path, "--no-shuffle"]
        words += ["--data", self.folder / "data", "--out", self.folder / "run", "--threads=1"]
        done = spikefit_program(*words, f"--batch={len(batches[0])}", f"--steps={len(batches)}")
        self.assertEqual(done.returncode, 0, done.stderr)
        lines = map(json.loads, (self.folder / "run/metrics.jsonl").read_text().splitlines())
        return [line["loss"] for line in lines if "step" in line]

    def test_spikformer(self):
        sizes = {"embed_dims": 16, "num_heads": 2, "depths": 1, "patch_size": 4}
        net = spikformer.Spikformer(STEPS, num_classes=CLASSES, **sizes)
        layers = self.has_parity(net, (3, 3, 12, 12))
        self.assertEqual((layers["matmul"], layers["permute"], layers["elementwise"]), (2, 0, 0))

    def test_attention_with_the_channels_last(self):
        layers = self.has_parity(TokenAttention(), (3, 3, 6, 6))
        self.assertEqual((layers["matmul"], layers["permute"], layers["elementwise"]), (2, 0, 1))

    @slow
    def test_qkformer(self):
        for kind in ("token", "channel"):
            with self.subTest(kind):
                self.setUp()
                net = qkformer.QKFormer(STEPS, 3, CLASSES, 16, (2, 2, 2), (1, 1, 1), 2.0, kind)
                self.assertEqual(self.has_parity(net, (3, 3, 32, 32))["permute"], 0)

    @slow
    def test_spike_driven_transformer(self):
        net = spike_driven_transformer.SpikeDrivenTransformer(
            STEPS, 3, CLASSES, 16, 2, 2, 2, "0011"
        )
        self.assertEqual(self.has_parity(net, (3, 3, 12, 12))["permute"], 0)

    @slow
    def test_maxformer(self):
        for cifar, side in ((False, 32), (True, 8)):
            with self.subTest(cifar=cifar):
                self.setUp()
                net = maxformer.MaxFormer(STEPS, 3, CLASSES, 16, (1, 1, 1), 2.0, cifar=cifar)
                self.assertEqual(self.has_parity(net, (3, 3, side, side))["permute"], 0)

    @slow
    def test_sew_with_and_and_iand(self):
        for cnf in ("AND", "IAND"):
            with self.subTest(cnf):
                self.setUp()
                options = {"cnf": cnf, "spiking_neuron": neuron.IFNode, "num_classes": CLASSES}
                net = sew_resnet.SEWResNet(sew_resnet.BasicBlock, [1, 1, 1, 1], **options)
                self.assertEqual(self.has_parity(over_steps(net), (4, 3, 16, 16))["elementwise"], 4)

    @slow
    def test_vgg_on_32_by_32(self):
        """Its classifier's widths are fixed, so for parity that is replaced by a narrow one."""
        widths = [4, "M", 8, "M", 8, "M", 8, "M", 8, "M"]
        net = spiking_vgg.SpikingVGG(widths, True, None, 2, False, neuron.LIFNode)
        net.classifier = layer.Linear(8 * 7 * 7, CLASSES)
        self.assertEqual(self.has_parity(over_steps(net), (4, 3, 32, 32))["adaptive_avg_pool2d"], 1)

    @slow
    def test_the_whole_vgg_passes_the_check_and_loads_back(self):
        options = {"spiking_neuron": neuron.IFNode, "num_classes": 10, "init_weights": False}
        net = over_steps(spiking_vgg.spiking_vgg11_bn(**options))
        files = convert(net, torch.randn(2, 3, 32, 32), self.folder, budget="2GiB")
        self.assertIsNotNone(files.agreement.gradient_error)
        load_trained(net, files.weights_path)

    @slow
    def test_forward_snasnet(self):
        """Its cell has every operation: none, identity, both convolutions and a pool."""
        args = SimpleNamespace(dataset="cifar100", celltype="forward", timestep=STEPS)
        args.second_avgpooling, args.threshold, args.tau = 9, 3.0, 4 / 3
        cell = np.array([[0, 2, 0, 1], [0, 0, 4, 0], [0, 0, 0, 3], [0, 0, 0, 0]])
        self.has_parity(snas_net.SNASNet(args, cell), (2, 3, 18, 18))

    @slow
    def test_converted_transformers_are_as_lean_as_the_installed_ones(self):
        for name, make in [
            ("spikformer-ti", spikformer.spikformer_ti),
            ("qkformer-384", qkformer.qkformer_10_384),
            ("sdt-384", spike_driven_transformer.sdt_8_384),
        ]:
            with self.subTest(name):
                settings = {"optimizer": {"type": "adamw"}}
                example, folder = torch.zeros(2, 3, 224, 224), self.folder / name
                files = convert(make(), example, folder, settings=settings, check=False)
                models = spikefit.Model(files.model_path), spikefit.Model(name)
                shapes = [{own.name: own.shape for own in model.tensors} for model in models]
                self.assertEqual(*shapes)
                counts = [sum(own.type not in RESHAPING for own in m.layers) for m in models]
                self.assertLessEqual(*counts)
                for budget in ("min", "64GiB"):
                    ours, by_hand = (spikefit.Plan(m, budget=budget, threads=2) for m in models)
                    self.assertLess(ours.arena_bytes, 1.02 * by_hand.arena_bytes, budget)
                    self.assertLess(ours.seconds, 1.02 * by_hand.seconds, budget)
