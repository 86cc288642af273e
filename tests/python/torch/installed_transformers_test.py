"""The installed transformers against the SpikingJelly classes that they follow."""

import itertools
import sys
from pathlib import Path

import spikefit
import torch
from spikingjelly.activation_based import neuron
from spikingjelly.activation_based.model import qkformer, spike_driven_transformer, spikformer
from support import Case, reset

ROOT = Path(__file__).resolve().parents[3]
sys.path.append(str(ROOT / "tools" / "peers"))
import library_models  # noqa: E402
import transformer_models  # noqa: E402

CLASSES, SAMPLES, MARGIN = 5, 2, 2e-5


def state_of(module):
    return {k: v for k, v in module.state_dict().items() if not k.endswith("num_batches_tracked")}


def run_with_margin(module, x):
    """Also whether every neuron fires at times, and none is within rounding of its threshold.

    An attention's neuron gets sums of spikes, which are exact and may lie right on it.
    """
    margins, rates = [], []
    for name, part in module.named_modules():
        if isinstance(part, neuron.LIFNode):

            def note(node, args, spikes, name=name):
                v, exact = 0, name.endswith("attn_lif")
                for current, fired in zip(args[0].detach(), spikes.detach(), strict=True):
                    h = (v + current) / 2
                    margins.append(1 if exact else float((h - node.v_threshold).abs().min()))
                    v = h * (1 - fired)
                rates.append(float(spikes.detach().mean()))

            part.register_forward_hook(note)
    reset(module)
    scores = module(x)
    return scores, min(margins) > MARGIN and min(rates) > 0 and max(rates) < 1


class InstalledTransformers(Case):
    def test_have_the_tensors_of_spikingjellys_classes(self):
        self.assertEqual(list(transformer_models.MODELS), list(library_models.LIBRARY_MODELS))
        for name, make in transformer_models.MODELS.items():
            with self.subTest(name), torch.device("meta"):
                path = ROOT / "tools" / "models" / f"{name}.json"
                self.assertEqual(path.read_text(), transformer_models.as_text(make()))
                module = library_models.library_module(name, 4)
                ours = spikefit.Model(path).tensors
                self.assertEqual(
                    {tensor.name: tensor.shape for tensor in ours},
                    {key: tuple(value.shape) for key, value in state_of(module).items()},
                )
                trained = {tensor.name for tensor in ours if tensor.trained}
                self.assertEqual(trained, set(dict(module.named_parameters())))

    def compare(self, spec, make):
        """One step's scores, gradients and running statistics, in the largest and smallest plan."""
        for seed in itertools.count():
            self.assertLess(seed, 40, "no seed keeps the margin")
            torch.manual_seed(seed)
            module = make()
            for part in module.modules():
                if isinstance(part, torch.nn.modules.batchnorm._BatchNorm):
                    torch.nn.init.uniform_(part.weight, 1, 2)
                    torch.nn.init.uniform_(part.bias, 0, 1.5)
            start = {key: value.clone() for key, value in state_of(module).items()}
            x = torch.randn(SAMPLES, *spec["input"]["shape"])
            scores, is_safe = run_with_margin(module.double(), x.double())
            if is_safe:
                break
        scores = scores.mean(0) if scores.dim() == 3 else scores
        direction = torch.randn(SAMPLES, CLASSES)
        scores.backward(direction.double())

        model = spikefit.Model(spec | {"outputs": [{"layer": "head", "over_time": "mean"}]})
        for budget in ("1GiB", "min"):
            plan = spikefit.Plan(model, batch=SAMPLES, step="gradients", budget=budget, threads=1)
            tensors = [start[tensor.name].clone() for tensor in model.tensors]
            gradients = [torch.zeros(t.shape) if t.trained else None for t in model.tensors]
            with spikefit.Net(plan) as net:
                forward = net.forward(x, tensors=tensors)
                forward.backward([direction], gradients=gradients)
            self.assert_near(torch.from_numpy(forward.outputs[0]), scores, "the scores")
            for tensor, value, gradient in zip(model.tensors, tensors, gradients, strict=True):
                if tensor.trained:
                    self.assert_near(gradient, module.get_parameter(tensor.name).grad, tensor.name)
                else:
                    self.assert_near(value, module.get_buffer(tensor.name), tensor.name)

    def test_spikformer_computes_alike(self):
        sizes = {"embed_dims": 32, "num_heads": 2, "depths": 1, "num_classes": CLASSES}
        self.compare(
            transformer_models.spikformer(32, 2, 1, 48, CLASSES),
            lambda: spikformer.Spikformer(img_size_h=48, img_size_w=48, **sizes),
        )

    def test_qkformer_computes_alike(self):
        sizes = {"embed_dims": 16, "num_heads": (2, 2, 2), "depths": (1, 1, 1)}
        self.compare(
            transformer_models.qkformer(16, 2, (1, 1, 1), 48, CLASSES),
            lambda: qkformer.QKFormer(num_classes=CLASSES, **sizes),
        )

    def test_the_spike_driven_transformer_computes_alike(self):
        sizes = {"embed_dims": 16, "num_heads": 2, "depths": 1, "num_classes": CLASSES}
        self.compare(
            transformer_models.spike_driven_transformer(16, 1, 32, CLASSES),
            lambda: spike_driven_transformer.SpikeDrivenTransformer(**sizes),
        )
