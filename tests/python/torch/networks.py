"""Small modules of the three libraries, written as their users write them."""

import snntorch as snn
import torch
from snntorch import surrogate, utils
from spikingjelly.activation_based import functional, layer, neuron
from torch import nn

# Norse 1.1 decorates its functions with what PyTorch has since dropped.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

import norse.torch as norse

STEPS, CLASSES = 4, 4


class Net(nn.Module):
    """A class of the user's own, in a line."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.body(self, x)


class SnnTorchNet(nn.Module):
    """Loops over time itself, on [samples, 2, 6, 6], and returns spikes and membranes."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.steps = STEPS
        self.features = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1),
            nn.BatchNorm2d(4),
            snn.Leaky(0.6, 0.7, learn_beta=True, init_hidden=True),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(dropout),
        )
        self.fc = nn.Linear(36, CLASSES)
        self.out = snn.Leaky(0.8, 0.2, surrogate.fast_sigmoid(5), learn_threshold=True)

    def forward(self, x):
        utils.reset(self.features)
        membrane = self.out.init_leaky()
        spikes, membranes = [], []
        for _ in range(self.steps):
            spike, membrane = self.out(self.fc(self.features(x)), membrane)
            spikes.append(spike)
            membranes.append(membrane)
        return torch.stack(spikes), torch.stack(membranes)


class Residual(nn.Module):
    """SpikingJelly in multi-step mode, on [steps, samples, 2, 6, 6]. It must be reset."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            layer.Conv2d(2, 4, 3, padding=1), layer.BatchNorm2d(4), neuron.ParametricLIFNode()
        )
        self.block = nn.Sequential(
            layer.Conv2d(4, 4, 3, padding=1, bias=False),
            layer.BatchNorm2d(4),
            neuron.LIFNode(decay_input=False, detach_reset=True),
        )
        self.head = nn.Sequential(layer.AvgPool2d(3), layer.Flatten(), layer.Linear(16, CLASSES))
        functional.set_step_mode(self, "m")

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.block(x))


def norse_net():
    """One step a call, on [samples, 2, 6, 6], with a state that is passed along."""
    fast = torch.tensor(500.0)
    return norse.SequentialState(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        norse.LIFBoxCell(norse.LIFBoxParameters(tau_mem_inv=fast, v_th=torch.tensor(0.25))),
        nn.Flatten(),
        nn.Linear(64, CLASSES),
        norse.LIBoxCell(norse.LIBoxParameters(fast, torch.tensor(0.0))),
    )


def step_net():
    """snnTorch, one step a call, on [samples, 6]."""
    return nn.Sequential(
        nn.Linear(6, 12),
        nn.BatchNorm1d(12),
        snn.Leaky(0.5, 0.5, init_hidden=True),
        nn.Linear(12, CLASSES),
    )


def flat_net():
    """SpikingJelly in multi-step mode, on [steps, samples, 6]. It can be pickled."""
    net = nn.Sequential(layer.Linear(6, 12), neuron.IFNode(0.5), layer.Linear(12, CLASSES))
    functional.set_step_mode(net, "m")
    return net
