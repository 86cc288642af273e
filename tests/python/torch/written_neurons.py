"""Neurons as papers write them, with no library."""

import torch
import torch.nn.functional as F
from torch import nn


class Rectangle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, membrane):
        ctx.save_for_backward(membrane)
        return membrane.gt(0.5).to(membrane.dtype)

    @staticmethod
    def backward(ctx, incoming):
        (membrane,) = ctx.saved_tensors
        return incoming.clone() * (abs(membrane - 0.5) < 0.5).to(membrane.dtype)


fire = Rectangle.apply


class Triangle(torch.autograd.Function):
    """Its width is learned, by a gradient that it makes up."""

    @staticmethod
    def forward(ctx, distance, width):
        spikes = (distance > 0).to(distance.dtype)
        ctx.save_for_backward(distance, width, spikes)
        return spikes

    @staticmethod
    def backward(ctx, incoming):
        distance, width, spikes = ctx.saved_tensors
        gradient = incoming * (width - distance.abs()) / width**2
        gradient[distance.abs() > width] = 0
        return gradient, (0.1 * incoming * spikes * distance).sum()


class Levels(torch.autograd.Function):
    @staticmethod
    def forward(ctx, membrane):
        ctx.save_for_backward(membrane)
        return torch.round(torch.clamp(membrane, 0, 4))

    @staticmethod
    def backward(ctx, incoming):
        (membrane,) = ctx.saved_tensors
        gradient = incoming.clone()
        gradient[membrane < 0] = 0
        gradient[membrane > 4] = 0
        return gradient


class Looped(nn.Module):
    """Its first step is written apart, and it fills its result in place."""

    def forward(self, x):
        output, spike, earlier = torch.zeros_like(x), torch.zeros_like(x[0]), 0
        for t in range(len(x)):
            membrane = earlier * 0.25 * (1 - spike.detach()) + x[t] if t else x[t]
            spike = fire(membrane)
            earlier = membrane.clone()
            output[t] = spike
        return output


class Integer(nn.Module):
    """It takes the samples first."""

    def forward(self, x):
        membrane, counts = 0, []
        for now in x.unbind(1):
            membrane = 0.5 * membrane + 3 * now
            count = Levels.apply(membrane)
            membrane = membrane - count.detach()
            counts.append(count / 4)
        return torch.stack(counts, 1)


class Adaptive(nn.Module):
    """Its state is in attributes, its decays are each channel's, and its start is learned."""

    def __init__(self, channels):
        super().__init__()
        self.decay = nn.Parameter(torch.randn(channels, 1, 1))
        self.rest = nn.Parameter(0.1 * torch.randn(channels))
        self.width = nn.Parameter(torch.tensor(1.0))
        self.register_buffer("jump", torch.rand(channels, 1, 1))
        self.clear()

    def clear(self):
        self.potential = self.fatigue = None

    def forward(self, x):
        if self.potential is None:
            self.potential = self.rest.view(-1, 1, 1).expand_as(x)
            self.fatigue = torch.zeros_like(x)
        self.potential = torch.sigmoid(self.decay) * self.potential + x
        spikes = Triangle.apply(self.potential - 0.5 - self.fatigue, self.width)
        self.potential = self.potential * (1 - spikes)
        self.fatigue = 0.8 * self.fatigue + self.jump * spikes
        self.rate = spikes.detach().mean()  # for a log; it is no state, and nothing clears it
        return spikes


class Passed(nn.Module):
    """It is given its state, returns that first, and has no autograd.Function."""

    def forward(self, x, membrane):
        membrane = 0.6 * membrane + x
        smooth = torch.sigmoid(4 * (membrane - 0.5))
        spikes = ((membrane > 0.5).to(x.dtype) - smooth).detach() + smooth
        return membrane * (1 - spikes), spikes


class Scheduled(nn.Module):
    """It has a gain for each step and channel, and a threshold that sinks."""

    def __init__(self, steps, channels):
        super().__init__()
        self.gain = nn.Parameter(1 + 0.3 * torch.randn(channels, steps))

    def forward(self, x):
        membrane, spikes = torch.zeros_like(x[0]), []
        for t, now in enumerate(x):
            membrane += self.gain[:, t, None, None] * now
            spikes.append(fire(membrane + t / len(x) / 4))
            membrane = membrane - spikes[-1]
        return torch.stack(spikes)


class Around(nn.Module):
    """A convolution, a neuron and a readout. `run` gives the neuron [steps, samples, ...]."""

    def __init__(self, cell, run=None):
        super().__init__()
        self.conv, self.cell, self.fc = nn.Conv2d(2, 4, 3), cell, nn.Linear(64, 3)
        self.run = run or (lambda cell, x: cell(x))

    def forward(self, x):
        currents = self.conv(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        return self.fc(self.run(self.cell, 2 * currents).flatten(2))


class Inline(nn.Module):
    """Three neurons that are only lines in its loop. The second is recurrent."""

    def __init__(self, steps):
        super().__init__()
        self.conv, self.fc, self.last = nn.Conv2d(2, 4, 3), nn.Linear(16, 9), nn.Linear(9, 3)
        self.back, self.decay = nn.Linear(9, 9), nn.Parameter(torch.rand(9))
        self.steps = steps

    def forward(self, x):
        v1 = s1 = x.new_zeros(len(x), 4, 4, 4)
        v2 = s2 = x.new_zeros(len(x), 9)
        v3 = s3 = total = x.new_zeros(len(x), 3)
        for _ in range(self.steps):
            v1 = v1 * 0.5 * (1 - s1) + self.conv(x)
            s1 = fire(v1)
            v2 = v2 * self.decay - s2 + 3 * self.fc(F.avg_pool2d(s1, 2).flatten(1)) + self.back(s2)
            s2 = fire(v2)
            v3 = v3 * 0.9 * (1 - s3) + self.last(s2) + 0.3
            s3 = fire(v3)
            total = total + s3
        return total / self.steps
