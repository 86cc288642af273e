"""The module that `compile` returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from spikefit_convert import ConversionError, neurons
from torch import Tensor, nn

from .._plan import Plan, Size
from .calls import Call, Traces
from .passes import Job, Workplace
from .plans import Planner, evaluates
from .traces import Trace

# One object serves both modules, so the two have the same parameters under the same keys.
SHARED = (
    *("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules", "_state_dict_hooks"),
    *("_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


@dataclass(frozen=True)
class Options:
    budget: Size | None
    timesteps: int | None
    time_axis: int | None
    forward: Callable[..., Any] | None
    precision: str | None
    threads: int | None


def require_usable(trace: Trace, inputs: Tensor) -> torch.device:
    """Returns the device. The library reads and writes the tensors where they lie."""
    device = trace.tensors[0].device if trace.tensors else inputs.device
    for described, tensor in zip(trace.model.tensors, trace.tensors, strict=True):
        if tensor.device != device or device.type not in ("cpu", "cuda"):
            raise ConversionError(
                f'"{described.name}" is on {tensor.device}; a compiled module must be all on the '
                "CPU or all on one CUDA device. spikefit.plan also takes one on the meta device"
            )
        if tensor.dtype != torch.float32 or type(tensor) not in (Tensor, nn.Parameter):
            raise ConversionError(
                f'"{described.name}" is a {type(tensor).__name__} of {tensor.dtype}, and must be a '
                "plain tensor of float32"
            )
        is_filter = id(tensor) in trace.filters
        is_last = is_filter and tensor.is_contiguous(memory_format=torch.channels_last)
        if not (tensor.is_contiguous() or is_last):
            order = "neither contiguous nor channels-last" if is_filter else "not contiguous"
            raise ConversionError(
                f'"{described.name}" is {order}; set its .data to .data.contiguous() before you '
                "make the optimizer"
            )
    return device


class Engine:
    """All that a compiled module has made from the module, and can make again."""

    def __init__(self, module: nn.Module, options: Options) -> None:
        self.traces = Traces(module, options.forward, options.timesteps, options.time_axis)
        self.planner = Planner(options.budget, options.precision, options.threads)
        self.workplace = Workplace()
        self.plan: Plan | None = None
        self.rates: dict[str, Tensor] = {}

    def run(self, call: Call) -> Any:
        inputs = self.traces.inputs_of(call)
        with self.workplace.lock:
            trace = self.traces.trace_for(call, inputs, len(inputs))
            device = require_usable(trace, inputs)
            if inputs.device != device:
                raise ConversionError(
                    f"the input is on {inputs.device}, and the module on {device}"
                )
            plan = self.plan = self.planner.plan_for(trace, len(inputs), device)

            def outputs() -> list[Tensor]:
                seed = int(torch.randint(1, 2**62, (), device="cpu")) if trace.has_dropout else 1
                is_final = evaluates(trace)
                tensors = trace.tensors if is_final else trace.tensors_to_differentiate()
                job = Job(self.workplace, plan, tensors, seed, is_final)
                found, self.rates = job.run(inputs)
                return found

            return trace.call(outputs)


class Compiled(nn.Module):
    """A module whose calls spikefit runs. All else about it is the original's."""

    _orig_mod: nn.Module  # the name under which tools look for what torch.compile has wrapped
    _spikefit_options: Options
    _spikefit: Engine

    def __init__(self, module: nn.Module, options: Options) -> None:
        own = vars(nn.Module()) | {"_orig_mod": module, "_spikefit_options": options}
        del own["training"]
        self._adopt(own)

    def _adopt(self, own: dict[str, Any]) -> None:
        module = own["_orig_mod"]
        self.__dict__.update(own, **{key: vars(module)[key] for key in SHARED})
        self.__dict__["_spikefit"] = Engine(module, own["_spikefit_options"])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._spikefit.run(Call(args, kwargs))

    @property
    def original(self) -> nn.Module:
        """The module that was compiled. Calling it runs it in PyTorch."""
        return self._orig_mod

    @property
    def plan(self) -> Plan | None:
        """That of the last call, or before any, of the example."""
        return self._spikefit.plan

    @property
    def firing_rates(self) -> dict[str, Tensor]:
        """Each spiking module's mean spikes for a neuron and step in the last call."""
        return dict(self._spikefit.rates)

    def release(self) -> None:
        """Gives the arena back, until the next call takes it again."""
        self._spikefit.workplace.clear()

    # ---- What passes through to the original ---------------------------------------------------

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_orig_mod" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self._orig_mod, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__ or name in ("forward", "_compiled_call_impl"):
            self.__dict__[name] = value
        else:
            setattr(self._orig_mod, name, value)

    def __delattr__(self, name: str) -> None:
        if name in self.__dict__:
            del self.__dict__[name]
        else:
            delattr(self._orig_mod, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._orig_mod)})

    def __getitem__(self, index: Any) -> Any:
        return self._orig_mod[index]

    def __setitem__(self, index: Any, value: nn.Module) -> None:
        self._orig_mod[index] = value

    def __iter__(self) -> Iterator[Any]:
        return iter(self._orig_mod)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"spikefit.compile({self._orig_mod!r})"

    def train(self, mode: bool = True) -> "Compiled":
        self._orig_mod.train(mode)
        return self

    def eval(self) -> "Compiled":
        self._orig_mod.eval()
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> "Compiled":
        self._orig_mod.apply(fn)
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "Compiled":
        device = next((parameter.device for parameter in self.parameters()), None)
        self._orig_mod._apply(*args, **kwargs)
        if any(parameter.device != device for parameter in self.parameters()):
            self.release()
        return self

    def parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.parameters(*args, **kwargs)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.named_parameters(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._orig_mod._load_from_state_dict(*args, **kwargs)

    # ---- Copies --------------------------------------------------------------------------------

    def __getstate__(self) -> dict[str, Any]:
        own = {key: value for key, value in self.__dict__.items() if key not in SHARED}
        return own | {"_spikefit": self.plan}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._adopt(state)
        self._spikefit.plan = state["_spikefit"]
        for module in self._orig_mod.modules():
            # snnTorch's reset goes through a list that a neuron joins only when it is constructed.
            if neurons.library(module) == "snntorch" and module not in module.instances:
                module.instances.append(module)

    def _replicate_for_data_parallel(self) -> nn.Module:
        raise ConversionError(
            "DataParallel cannot run a compiled module; use DistributedDataParallel"
        )
