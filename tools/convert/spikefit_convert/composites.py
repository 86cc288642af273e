"""Functions that have no layer of their own, written with others that do.

Each takes the function's arguments, and is traced in its place.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Composite = Callable[..., Any]  # NotImplemented leaves the call to its own rule
COMPOSITES: dict[str, Composite] = {}


def composite(name: str) -> Callable[[Composite], Composite]:
    return lambda function: COMPOSITES.setdefault(name, function)


def _shifted(input: Tensor, dim: int) -> Tensor:
    return input - input.detach().amax(dim, keepdim=True)


@composite("softmax")
def _softmax(input: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
    if dim is None or dtype not in (None, torch.float32):
        return NotImplemented
    powers = _shifted(input, dim).exp()
    return powers / powers.sum(dim, keepdim=True)


@composite("log_softmax")
def _log_softmax(input: Tensor, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
    if dim is None or dtype not in (None, torch.float32):
        return NotImplemented
    shifted = _shifted(input, dim)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@composite("var")
def _var(
    input: Tensor, dim: Any, unbiased: bool = True, keepdim: bool = False, correction: Any = None
) -> Any:
    mean = input.mean(dim, keepdim=True)
    freedom = input.numel() // mean.numel() - (unbiased if correction is None else correction)
    return (input - mean).square().sum(dim, keepdim=keepdim) / freedom


@composite("std")
def _std(input: Tensor, dim: Any, *args: Any, **kwargs: Any) -> Any:
    return _var(input, dim, *args, **kwargs).sqrt()


@composite("rms_norm")
def _rms_norm(input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
    power = input.square().mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    scaled = input * torch.rsqrt(power + (torch.finfo(input.dtype).eps if eps is None else eps))
    return scaled if weight is None else scaled * weight


@composite("amin")
def _amin(input: Tensor, dim: Any, keepdim: bool = False) -> Any:
    return -(-input).amax(dim, keepdim)


@composite("max")
def _larger(input: Tensor, other: Any) -> Any:
    return torch.maximum(input, other) if isinstance(other, Tensor) else NotImplemented


@composite("prelu")
def _prelu(input: Tensor, weight: Tensor) -> Any:
    return torch.where(input > 0, input, weight.view(-1, *[1] * (input.dim() - 2)) * input)


@composite("glu")
def _glu(input: Tensor, dim: int = -1) -> Any:
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


@composite("scaled_dot_product_attention")
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
) -> Any:
    if attn_mask is not None or is_causal:
        return NotImplemented
    scores = query @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    return torch.nn.functional.dropout(_softmax(scores, -1), dropout_p) @ value
