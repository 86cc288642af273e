"""Lets a module run without computing or keeping activations, and without being changed.

The input is a tensor on the `meta` device, which has a shape and no data. Any function that meets
one gets `meta` stand-ins for its other operands, so the module may be on any device. Constants that
the module makes for itself stay real, since their values matter to a trace.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .values import is_in_place, map_tensors, tensors_in

CASTS = {"to", "float", "type", "type_as", "cpu", "cuda", "detach", "data"}
FACTORIES = {"zeros_like", "ones_like", "empty_like", "full_like", "new_zeros", "new_empty"}
FACTORIES |= {"new_ones", "new_full", "rand_like", "randn_like", "randint_like"}
READERS = {
    *("__bool__", "__float__", "__int__", "__index__", "__array__", "__format__", "item"),
    *("tolist", "numpy", "equal", "allclose", "is_nonzero"),
}
ALIASES = {"data", "detach", "view", "__getitem__", "t", "T"}
PICKS = {"__getitem__", "__setitem__", "index_put", "index_put_", "masked_select"}
NORMS = {"batch_norm", "instance_norm"}  # they write to their statistics


class NeedsValues(Exception):
    """The module looked at the values of a tensor that has none."""


class StandIns:
    def __init__(self, root: nn.Module, device: torch.device) -> None:
        self.device = device  # where the module believes that its tensors are
        self.writes: Counter[str] = Counter()  # to the module's own tensors, all of them held back
        self.reads: dict[int, Tensor] = {}  # tensors older than the run whose values it used
        self.has_data = False
        self._actual = WeakIdKeyDictionary()
        self._made = WeakIdKeyDictionary()  # for each tensor, whether training changes it
        owned = (*root.named_parameters(), *root.named_buffers())
        self._keys = WeakIdKeyDictionary()
        for key, tensor in owned:
            self._keys[tensor] = key

    def actual(self, tensor: Tensor) -> Tensor:
        """The tensor that functions are given in this one's place."""
        return self._actual.get(tensor, tensor)

    def substitute(self, tensor: Tensor, actual: Tensor) -> None:
        self._actual[tensor] = actual

    def is_learned(self, tensor: Tensor) -> bool:
        """Whether training changes it, even if no gradient reaches it."""
        return self._made.get(tensor, tensor.requires_grad)

    def run(self, func: Any, name: str, args: Any, kwargs: Any, *, in_cell: bool) -> Any:
        """A library's neuron is left to see that it has `meta` tensors; other code is not."""
        operands = tensors_in([args, kwargs])
        first = args[0] if args and isinstance(args[0], Tensor) else None
        key = None if first is None else self._keys.get(first)
        if key is not None and is_in_place(name) and not in_cell:
            self.writes[key] += 1
            return None if name == "__setitem__" else first
        if in_cell and name == "requires_grad_" and first is not None and not first.is_leaf:
            return first  # it would be a leaf, had it not been moved to the meta device
        if name in NORMS:
            self._protect(operands)
        is_learned = not in_cell and any(map(self.is_learned, operands))
        if name in READERS and is_learned and not self.has_data:
            raise NeedsValues(name)
        if any(self.actual(tensor).is_meta for tensor in operands):
            result = self._run_empty(func, name, args, kwargs, in_cell)
            used = [t for t in operands if not (isinstance(t, nn.Parameter) and t.dim() > 1)]
        else:
            result, used = self._call(func, args, kwargs, self.actual), operands
        outputs = tensors_in(result)
        if name in READERS or (outputs and name not in FACTORIES):
            self.reads |= {id(tensor): tensor for tensor in used if self._is_setting(tensor)}
        for tensor in outputs:
            if not any(tensor is operand for operand in operands):
                self._made[tensor] = is_learned and name not in FACTORIES
            if key is not None and name in ALIASES:
                self._keys[tensor] = key
        return result

    def _is_setting(self, tensor: Tensor) -> bool:
        return type(tensor) in (Tensor, nn.Parameter) and not (
            tensor.is_meta or tensor.requires_grad or tensor in self._made
        )

    def _protect(self, operands: list[Tensor]) -> None:
        for tensor in operands:
            is_buffer = tensor in self._keys and not isinstance(tensor, nn.Parameter)
            if is_buffer and tensor not in self._actual:
                self._actual[tensor] = tensor.clone()

    def _call(self, func: Any, args: Any, kwargs: Any, swap: Callable[[Tensor], Tensor]) -> Any:
        given = map_tensors(swap, args)
        result = func(*given, **map_tensors(swap, kwargs))
        return args[0] if given and result is given[0] else result

    def _run_empty(self, func: Any, name: str, args: Any, kwargs: Any, in_cell: bool) -> Any:
        if name in READERS:
            raise NeedsValues(name)
        if not in_cell and name in ("device", "is_cuda"):
            return self.device if name == "device" else self.device.type == "cuda"
        if name in FACTORIES:
            kwargs = kwargs | {"device": "meta" if in_cell else self.device}
        elif name in ("to", "type", "type_as", "cpu", "cuda") and (len(args) > 1 or name != "type"):
            dtype = _dtype_asked(name, args, kwargs)
            return self._call(Tensor.to, (args[0], dtype), {}, self.actual)
        elif is_in_place(name) and not self.actual(args[0]).is_meta:
            self._actual[args[0]] = self.actual(args[0]).to("meta")
        try:
            return self._call(func, args, kwargs, partial(self._empty, is_picking=name in PICKS))
        except (NotImplementedError, RuntimeError) as problem:
            if isinstance(problem, NotImplementedError) or "meta" in str(problem).lower():
                raise NeedsValues(name) from problem
            raise

    def _empty(self, tensor: Tensor, is_picking: bool) -> Tensor:
        """Indices stay real, and so do masks that pick elements."""
        actual = self.actual(tensor)
        is_value = actual.is_floating_point() or (actual.dtype == torch.bool and not is_picking)
        return actual.to("meta") if is_value else actual


def _dtype_asked(name: str, args: Any, kwargs: Any) -> torch.dtype:
    """By a cast, whose device is ignored."""
    if name == "type" and not isinstance(args[1], torch.dtype):
        return torch.empty(0, device="cpu").type(args[1]).dtype
    for value in (*args[1:], *kwargs.values()):
        if isinstance(value, torch.dtype | Tensor):
            return getattr(value, "dtype", value)
    return args[0].dtype
