"""Weights files, to and from a module."""

import os
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from . import neurons
from .constants import CONSTANTS
from .graph import ConversionError


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers that add to a state_dict's keys."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def save_weights(tensors: dict[str, torch.Tensor], path: Path, model_text: str) -> None:
    """The file records its model, as those of the `spikefit` program do."""
    plain = {key: tensor.detach().contiguous() for key, tensor in tensors.items()}
    for key, tensor in plain.items():
        if tensor.untyped_storage().nbytes() != tensor.nbytes:  # safetensors refuses a view
            plain[key] = tensor.clone()
    save_file(plain, path, metadata={"format": "pt", "model": model_text})


def keys_without_a_place(module: nn.Module) -> set[str]:
    """Those of the state_dict that no weights file holds: integers, aliases, neurons' settings."""
    tensors = module.state_dict(keep_vars=True)
    first = {id(tensor): key for key, tensor in reversed(tensors.items())}
    keys = {k for k, t in tensors.items() if not t.is_floating_point() or first[id(t)] != k}
    for name, part in module.named_modules():
        if neurons.has_settings(part):
            keys |= {f"{name}.{key}".lstrip(".") for key in part._buffers}
    return keys


def load_trained(module: nn.Module, path: str | os.PathLike[str], *, partial: bool = False) -> None:
    """Loads spikefit's weights into the module, strictly. If they do not fit, nothing changes.

    The module keeps its neurons' fixed settings and its norms' counters. With `partial` it also
    keeps any other tensor that the file lacks, such as those of a layer that `convert` left out.
    """
    module = unwrapped(module)
    state = module.state_dict()
    trained = {
        k: t for k, t in load_file(path).items() if k in state or not k.startswith(CONSTANTS)
    }
    for key in trained.keys() & state.keys():
        if trained[key].squeeze().shape == state[key].squeeze().shape:
            trained[key] = trained[key].reshape(state[key].shape)
    lacking = state.keys() - trained.keys() - keys_without_a_place(module)
    problems = {
        "missing (partial=True allows that)": set() if partial else lacking,
        "surplus": trained.keys() - state.keys(),
        "misshapen": {
            k for k in trained.keys() & state.keys() if trained[k].shape != state[k].shape
        },
    }
    if found := [f"{what}: {', '.join(sorted(keys))}" for what, keys in problems.items() if keys]:
        raise ConversionError(f"{path} does not fit the module; {'; '.join(found)}")
    module.load_state_dict(state | trained, strict=True)
