"""For a module that cannot run as a whole, finds the largest parts that can."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from torch import nn

from .graph import ConversionError, Shape
from .network import empty, network_of
from .runner import Runner
from .standins import NeedsValues
from .tracer import Tracer

MOST_NAMED = 5


@dataclass
class Part:
    name: str
    module: nn.Module

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())


@dataclass
class Search:
    runner: Runner
    tracer: Tracer  # of the whole module, which has seen what each part is given

    def runs(self, part: nn.Module, first: nn.Module) -> bool:
        """Whether `part` can be traced on what `first` was given."""
        given, samples = self.tracer.given[first], self.tracer.samples
        shape = given[0]
        axes: list[int | None] = [None] if shape[0] == samples else []
        axes += [at for at in (0, 1) if len(shape) in (3, 5) and shape[1 - at] == samples]
        for axis in axes:
            runner = Runner(nn.Sequential(part), part, axis, has_time=axis is not None)
            runner = replace(runner, training=self.runner.training)
            inputs = empty(shape) if axis is None else empty(shape).movedim(axis, 1)
            try:
                network_of(runner, inputs)
            except Exception:  # it may also need more arguments, or its parent's help
                continue
            return True
        return False

    def within(self, parent: nn.Module, name: str) -> Iterator[Part]:
        children = list(parent.named_children())
        is_chain = isinstance(parent, nn.Sequential) and len(children) == len(parent)
        fit = [bool(self.tracer.given[child]) and self.runs(child, child) for _, child in children]
        at = 0
        while at < len(children):
            key, child = children[at]
            end = at + 1
            while is_chain and fit[at] and end < len(children) and fit[end]:
                end += 1
            chain = nn.Sequential(*(module for _, module in children[at:end]))
            if end > at + 1 and self.runs(chain, child):
                yield Part(f"{name}[{at}:{end}]", chain)
                at = end
                continue
            path = f"{name}[{key}]" if key.isdecimal() else f"{name}.{key}"
            yield from [Part(path, child)] if fit[at] else self.within(child, path)
            at += 1


def _largest_parts(runner: Runner, shape: Shape) -> list[Part]:
    tracers: list[Tracer] = []
    with suppress(Exception):  # what the parts were given until then still serves
        runner.run(empty((2, *shape[1:])), tracers.append)
    parts = Search(runner, tracers[0]).within(runner.module, "net") if tracers else ()
    return sorted((part for part in parts if part.parameters), key=lambda part: -part.parameters)


@contextmanager
def naming_parts(runner: Runner, shape: Shape) -> Iterator[None]:
    """Adds them to the message of a trace that fails."""
    try:
        yield
    except (ConversionError, NeedsValues) as problem:
        message = str(problem)
        if isinstance(problem, NeedsValues):
            message = f"spikefit cannot express:\n  {message}"
        total = Part("", runner.module).parameters
        named = [
            f"\n  {part.name} ({part.parameters / total:.0%} of the parameters)"
            for part in _largest_parts(runner, shape)[:MOST_NAMED]
        ]
        if named:
            message += "\nThe largest parts that can run, with the rest left to PyTorch:"
        raise ConversionError(message + "".join(named)) from None
