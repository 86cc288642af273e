"""The library's forward and backward passes as one node of PyTorch's autograd."""

import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from spikefit_convert import ConversionError
from torch import Tensor, nn

from .._arrays import Array
from .._net import Net
from .._passes import Pass
from .._plan import Plan

ARENA_ALIGNMENT, ARRAY_ALIGNMENT = 256, 16


def _array(tensor: Tensor | None, shape: tuple[int, ...] | None = None) -> Array | None:
    """`shape` is the model's for a learned constant, which a module may keep with more axes."""
    if tensor is None:
        return None
    if shape is not None and tuple(tensor.shape) != tuple(shape):
        tensor = tensor.detach().view(shape)
    dtype = str(tensor.dtype).removeprefix("torch.")
    return Array.from_address(
        tensor.data_ptr(),
        tensor.shape,
        tensor.stride(),
        dtype,
        device=str(tensor.device),
        owner=tensor.detach(),  # which holds the memory even if the tensor is given other `.data`
    )


def _is_aligned(tensor: Tensor) -> bool:
    return not tensor.is_cuda or tensor.data_ptr() % ARRAY_ALIGNMENT == 0


def dense(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor if _is_aligned(tensor) else tensor.clone()


def _on(device: torch.device) -> AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _stream(device: torch.device) -> int | None:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


def _gpu_arena(plan: Plan, device: torch.device) -> Tensor:
    """From PyTorch's allocator, so that memory which it has cached is not taken twice."""
    arena = torch.empty(plan.arena_bytes + ARENA_ALIGNMENT, dtype=torch.uint8, device=device)
    # A new net writes it at once, and queued work may still be using it.
    torch.cuda.current_stream(device).synchronize()
    return arena[-arena.data_ptr() % ARENA_ALIGNMENT :]


class Workplace:
    """Holds the net of one plan at a time, so that all of a module's plans share its budget."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._net: Net | None = None
        self._arena: Tensor | None = None

    def net_for(self, plan: Plan, device: torch.device) -> Net:
        if self._net is None or self._net.plan is not plan:
            self.clear()
            # On a CPU the library maps the arena itself, in huge pages, which are faster.
            self._arena = _gpu_arena(plan, device) if device.type == "cuda" else None
            self._net = Net(plan, arena=_array(self._arena))
        if self._arena is not None:
            self._arena.record_stream(torch.cuda.current_stream(device))
        return self._net

    def clear(self) -> None:
        with self.lock:
            if self._net is not None:
                self._net.close()
            self._net = self._arena = None


@dataclass
class Job:
    """One call of a model."""

    workplace: Workplace
    plan: Plan
    tensors: list[Tensor]  # in the model's order
    seed: int
    evaluates: bool

    def run(self, inputs: Tensor) -> tuple[list[Tensor], dict[str, Tensor]]:
        """Returns the model's outputs, and each spiking layer's firing rate."""
        model = self.plan.source
        parameters = [t for t in self.tensors if t.requires_grad or isinstance(t, nn.Parameter)]
        results = _Passes.apply(self, dense(inputs), *parameters)
        names = (layer.name for layer in model.layers if layer.spikes)
        count = len(model.outputs)
        return list(results[:count]), dict(zip(names, results[count:], strict=True))

    def forward(self, inputs: Tensor, outputs: list[Tensor | None], rates: Tensor | None) -> Pass:
        """Without `rates` it repeats a pass, which has moved the statistics already."""
        described = self.plan.source.tensors
        return self.workplace.net_for(self.plan, inputs.device).forward(
            _array(inputs),
            tensors=[_array(t, own.shape) for t, own in zip(self.tensors, described, strict=True)],
            outputs=list(map(_array, outputs)),
            firing_rates=_array(rates),
            seed=self.seed,
            stream=_stream(inputs.device),
            evaluate=self.evaluates,
            keep_statistics=rates is None,
        )


def _engine_runs(node: Any) -> bool | None:
    """Whether this backward pass adds to a parameter's `.grad`; None if it returns the gradient."""
    try:
        return None if node is None else torch._C._will_engine_execute_node(node)
    except RuntimeError:  # torch.autograd.grad is asking for it
        return None


def _adds_to_grad(parameter: Tensor, node: Any) -> bool:
    """Whether autograd would do nothing with a gradient but add it to the `.grad` that is there.

    Then the library adds it itself, and no second set of gradients is needed. The node still runs,
    with nothing to add, and that is what DistributedDataParallel waits for.
    """
    if not _engine_runs(node) or parameter.grad is None or parameter._backward_hooks:
        return False
    gradient = parameter.grad
    if getattr(parameter, "_post_accumulate_grad_hooks", None) or gradient.requires_grad:
        return False
    if gradient.is_sparse or gradient.stride() != parameter.stride() or not _is_aligned(gradient):
        return False
    return gradient.dtype == parameter.dtype


def _room_for_gradients(
    ctx: Any, reached: list[bool]
) -> tuple[list[Tensor | None], dict[int, Tensor]]:
    """For each of the model's tensors. The second has those that are new, by their tensor's id."""
    nodes = {id(node.variable): node for node, _ in ctx.next_functions if hasattr(node, "variable")}
    tensors = ctx.job.tensors
    wanted = [t for t, is_reached in zip(tensors, reached, strict=True) if is_reached]
    wanted = [
        t for t in wanted if id(t) in ctx.trained and _engine_runs(nodes.get(id(t))) is not False
    ]
    present = {id(t): t.grad for t in wanted if _adds_to_grad(t, nodes.get(id(t)))}
    make = torch.zeros_like if present else torch.empty_like
    new = {id(tensor): make(tensor) for tensor in wanted if id(tensor) not in present}
    return list(map((present | new).get, map(id, tensors))), new


def _rate_gradients(
    job: Job, like: Tensor, given: tuple[Tensor | None, ...]
) -> tuple[Tensor | None, list[bool] | None]:
    """From those of the spiking layers, one for every layer, and whether the loss reads it."""
    if all(gradient is None for gradient in given):
        return None, None
    found, zero = iter(given), like.new_zeros(())
    each = [next(found) if layer.spikes else None for layer in job.plan.source.layers]
    gradients = torch.stack([zero if gradient is None else gradient for gradient in each])
    return gradients, [gradient is not None for gradient in each]


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, job: Job, inputs: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        model, steps = job.plan.source, [job.plan.timesteps]
        shapes = [(len(inputs), *steps * own.each_step, *own.shape) for own in model.outputs]
        outputs = [inputs.new_empty(shape) for shape in shapes]
        rates = inputs.new_empty(len(model.layers))
        with job.workplace.lock, _on(inputs.device):
            ctx.held = job.forward(inputs, list(outputs), rates)
        ctx.held.outputs = ctx.held.firing_rates = None  # or they would live as long as the graph
        ctx.job, ctx.order = job, list(map(id, parameters))
        ctx.trained = {id(parameter) for parameter in parameters if parameter.requires_grad}
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(inputs, *parameters)  # so that autograd notices a change in place
        # Each rate is a result of its own, so that the backward pass sees which ones a loss read.
        return *outputs, *(rates[at].clone() for at, own in enumerate(model.layers) if own.spikes)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ConversionError(
                "create_graph=True asks for second derivatives, which spikefit does not have"
            )
        job, inputs = ctx.job, ctx.saved_tensors[0]
        model = job.plan.source
        of_outputs = [None if part is None else dense(part) for part in given[: len(model.outputs)]]
        of_rates, rates_read = _rate_gradients(job, inputs, given[len(model.outputs) :])
        reached = model.reach([gradient is not None for gradient in of_outputs], rates_read)
        of_inputs = torch.empty_like(inputs) if ctx.needs_input_grad[1] else None
        gradients, new = _room_for_gradients(ctx, reached)
        held, ctx.held = ctx.held, None
        with job.workplace.lock, _on(inputs.device):
            if held is None or held.stale:
                held = job.forward(inputs, [None] * len(of_outputs), None)
            held.backward(
                list(map(_array, of_outputs)),
                rate_gradients=_array(of_rates),
                input_gradient=_array(of_inputs),
                gradients=[
                    _array(g, t.shape) for g, t in zip(gradients, model.tensors, strict=True)
                ],
                accumulate=sum(gradient is not None for gradient in gradients) > len(new),
                stream=_stream(inputs.device),
            )
        return None, of_inputs, *map(new.get, ctx.order)
