"""PyTorch's elementwise operators as expressions, with the same gradients at ties and kinks.

The table is of ATen's operators, to which all of PyTorch's functions and methods come down.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ..values import map_tensors, tensors_in
from .terms import FUNCTIONS, Term, call, number

Builder = Callable[..., Term]
where = partial(call, "where")


def _scaled(term: Any, factor: float) -> Any:
    return term if factor == 1 else call("*", factor, term)


def _divide(a: Term, b: Any, rounding_mode: str | None = None) -> Term:
    return call(rounding_mode, call("/", a, b)) if rounding_mode else call("/", a, b)


def _clamp(x: Term, min: Any = None, max: Any = None) -> Term:
    return call("clamp", x, -math.inf if min is None else min, math.inf if max is None else max)


def _slope_at_limit(limit: float | Tensor) -> float:
    """The gradient that this PyTorch's clamp passes at a limit. Older releases pass all of it."""
    x = torch.zeros((), device="cpu", requires_grad=True)
    return float(torch.autograd.grad(torch.clamp(x, min=limit), x)[0])


with torch.inference_mode(False), torch.enable_grad():
    _AT_NUMBER, _AT_TENSOR = _slope_at_limit(0.0), _slope_at_limit(torch.zeros((), device="cpu"))


def _torch_clamp(x: Term, min: Any = None, max: Any = None) -> Term:
    """Ties are no rarity: a sum of spikes is often clamped to 1."""
    has_tensor = isinstance(min, Term) or isinstance(max, Term)
    if (_AT_TENSOR if has_tensor else _AT_NUMBER) == 1:
        return _clamp(x, min, max)
    if has_tensor:  # half, as at any tie
        above = x if min is None else call("max", x, min)
        return above if max is None else call("min", above, max)
    tests = [call(op, x, limit) for op, limit in ((">", min), ("<", max)) if limit is not None]
    slope = call("and", *tests) if len(tests) == 2 else tests[0]
    return call("gradient", _clamp(x, min, max), x, slope)


def _hardtanh(x: Term, min_val: float = -1, max_val: float = 1) -> Term:
    """In every release it passes no gradient at its ends."""
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def _elu(x: Term, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Term:
    below = call("expm1", _scaled(_clamp(x, max=0), input_scale))
    return _scaled(where(x > 0, x, _scaled(below, alpha)), scale)


def _gelu(x: Term, approximate: str = "none") -> Term:
    if approximate == "tanh":
        return 0.5 * x * (1 + call("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + call("erf", x * math.sqrt(0.5)))


def _softplus(x: Term, beta: float = 1, threshold: float = 20) -> Term:
    smooth = call("softplus", x) if beta == 1 else call("softplus", beta * x) / beta
    return smooth if threshold >= 20 else where(beta * x > threshold, x, smooth)


def _round(x: Term, decimals: int = 0) -> Term:
    return call("round", x * 10**decimals) / 10**decimals if decimals else call("round", x)


def _heaviside(x: Term, at_zero: Any) -> Term:
    return where(call("==", x, 0), at_zero, x > 0)


def _xor(a: Term, b: Any) -> Term:
    return call("!=", call("not", a), call("not", b))


_LOGIC: dict[str, Builder] = {op: partial(call, op) for op in ("and", "or", "not")} | {"xor": _xor}
_TESTS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_RENAMED = {"mul": "*", "pow": "**", "remainder": "%", "minimum": "min", "maximum": "max"}

OPERATORS: dict[str, Builder] = {
    **{op: partial(call, op) for op in (*FUNCTIONS, "neg", "where")},
    **{op: partial(call, ours) for op, ours in (_TESTS | _RENAMED).items()},
    **{f"logical_{op}": build for op, build in _LOGIC.items()},
    "add": lambda a, b, alpha=1: call("+", a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha=1: call("-", a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: call("-", b, _scaled(a, alpha)),
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "fmod": lambda a, b: a - _divide(a, b, "trunc") * b,
    "frac": lambda x: x - call("trunc", x),
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda x, a, b, value=1: x + _scaled(a, value) * b,
    "addcdiv": lambda x, a, b, value=1: x + _scaled(a, value) / b,
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clamp": _torch_clamp,
    "clamp_min": _torch_clamp,
    "clamp_max": lambda x, max: _torch_clamp(x, max=max),
    "round": _round,
    "sgn": partial(call, "sign"),
    "heaviside": _heaviside,
    "erfc": lambda x: 1 - call("erf", x),
    "exp2": lambda x: call("exp", x * math.log(2)),
    "log2": lambda x: call("log", x) / math.log(2),
    "log10": lambda x: call("log", x) / math.log(10),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "leaky_relu": lambda x, negative_slope=0.01: where(x > 0, x, x * negative_slope),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda x: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x: x * _hardtanh(x + 3, 0, 6) / 6,
    "hardshrink": lambda x, lambd=0.5: where(call("abs", x) > lambd, x, 0),
    "softshrink": lambda x, lambd=0.5: x - _clamp(x, -lambd, lambd),
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "gelu": _gelu,
    "silu": lambda x: x * call("sigmoid", x),
    "mish": lambda x: x * call("tanh", call("softplus", x)),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: -call("softplus", -x),
    "_prelu_kernel": lambda x, weight: where(x > 0, x, weight * x),
}
ON_TRUTHS = {f"bitwise_{op}": build for op, build in _LOGIC.items()} | {"add": _LOGIC["or"]}
ALIASES = {"clone", "alias", "lift_fresh", "_to_copy"}


def operator_name(func: Any) -> str:
    """That of an ATen operator, the same for its form that works in place."""
    return str(func.overloadpacket.__name__).removesuffix("_")


def cast(term: Term, source: torch.dtype, target: torch.dtype) -> Term:
    if target == torch.bool and source != torch.bool:
        return call("!=", term, 0)
    if source.is_floating_point and not target.is_floating_point:
        return call("detach", call("trunc", term))
    return term


def builder_of(func: Any, result: Tensor) -> Builder | None:
    """It takes the operator's arguments, with terms for tensors. None if it is not elementwise."""
    op = operator_name(func)
    if result.dtype == torch.bool and op in ON_TRUTHS:
        return ON_TRUTHS[op]
    return OPERATORS.get(op) if func.namespace == "aten" else None


class _NotElementwise(Exception):
    pass


class PlainDispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or PyTorch would import its compiler, which takes seconds, only to keep it out."""
        return False


class _Watcher(PlainDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.terms: dict[int, Term] = {}
        self._alive: list[Tensor] = []

    def bind(self, tensor: Tensor, term: Term) -> Tensor:
        self.terms[id(tensor)] = term
        self._alive.append(tensor)
        return tensor

    def term(self, tensor: Tensor) -> Term:
        if id(tensor) not in self.terms and tensor.numel() != 1:
            raise _NotElementwise
        return self.terms[id(tensor)] if id(tensor) in self.terms else number(float(tensor))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, op = func(*args, **(kwargs or {})), operator_name(func)
        if not any(id(tensor) in self.terms for tensor in tensors_in([args, kwargs])):
            return result
        first = next(iter(tensors_in(result)), None)
        if first is None:
            raise _NotElementwise
        if op in ALIASES:
            self.bind(first, cast(self.term(args[0]), args[0].dtype, first.dtype))
        elif op == "detach":
            self.bind(first, call("detach", self.term(args[0])))
        elif build := builder_of(func, first):
            operands, options = map_tensors(self.term, (args, kwargs or {}))
            self.bind(first, build(*operands, **options))
        else:
            raise _NotElementwise
        return result


def term_of(func: Any, args: Any, kwargs: Any, terms: dict[int, Term]) -> Term | None:
    """What a call of any PyTorch function computes, or None unless it is elementwise.

    `terms` stand for tensors, by their ids. Any other tensor must hold one number. The function is
    called on stand-ins, so nothing changes and the tensors may be on any device.
    """
    watcher = _Watcher()

    def stand_in(tensor: Tensor) -> Tensor:
        if id(tensor) not in terms:
            return tensor.detach().to("cpu", copy=True)
        return watcher.bind(torch.ones(1, dtype=tensor.dtype, device="cpu"), terms[id(tensor)])

    try:
        operands, options = map_tensors(stand_in, (args, kwargs or {}))
        with watcher:
            result = func(*operands, **options)
    except (_NotElementwise, AssertionError, RuntimeError, IndexError, TypeError, ValueError):
        return None
    return watcher.terms.get(id(result))
