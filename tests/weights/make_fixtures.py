"""Writes fixtures/: one set of weights, saved by PyTorch in each of the ways that people save them.

Run it with the packages of tools/peers/requirements.txt.
"""

import argparse
import json
import os
import shutil
from collections import OrderedDict
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

FIXTURES = Path(__file__).resolve().parent / "fixtures"
MODEL = {
    "timesteps": 2,
    "input": {"shape": [2, 3, 3]},
    "layers": [
        {"type": "conv2d", "name": "body.0", "out_channels": 3, "kernel_size": [2, 3]},
        {"type": "batch_norm", "name": "body.1"},
        {"type": "flatten"},
        {"type": "linear", "name": "fc", "out_features": 4},
    ],
}


class Trap:
    """Unpickling it would make a folder."""

    def __reduce__(self) -> tuple[object, ...]:
        return os.mkdir, ("the-pickle-was-run",)


def network(sign: int = 1) -> nn.Module:
    """Every value is different, and exact in 16 bits."""
    body = nn.Sequential(nn.Conv2d(2, 3, (2, 3)), nn.BatchNorm2d(3), nn.Flatten())
    net = nn.Sequential(OrderedDict(body=body, fc=nn.Linear(6, 4)))
    count = 1
    for tensor in net.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(sign * torch.arange(count, count + tensor.numel()).view_as(tensor) / 8)
            count += tensor.numel()
    return net


def prefixed(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {prefix + key: value for key, value in state.items()}


def views(state: dict[str, Tensor]) -> dict[str, Tensor]:
    both = torch.stack([state["body.1.weight"], state["body.1.bias"]], 1)
    wide = torch.zeros(9, 7)
    wide[2:8, 1:5] = state["fc.weight"].t()
    tagged = nn.Parameter(state["fc.bias"].clone())
    tagged.no_decay = True  # type: ignore[attr-defined]
    noted = state["body.0.bias"].clone()
    noted.origin = "scratch"  # type: ignore[attr-defined]
    return state | {
        "body.0.weight": state["body.0.weight"].contiguous(memory_format=torch.channels_last),
        "body.0.bias": noted,
        "body.1.weight": both[:, 0],
        "body.1.bias": both[:, 1],
        "fc.weight": wide[2:8, 1:5].t(),
        "fc.bias": tagged,
    }


def training_state() -> dict[str, object]:
    net = network()
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.ones(2, 2, 3, 3)).sum().backward()
    optimizer.step()
    return {
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5]).state_dict(),
        "args": argparse.Namespace(lr=0.1, out=PurePosixPath("logs"), tags={"a"}, seed=2**70),
        "max_test_acc": np.float64(0.5),
        "history": np.arange(3),
        "odd": [torch.ones(1, dtype=torch.complex64), torch.eye(2).to_sparse(), b"\xff", Trap()],
    }


def write_shards(state: dict[str, Tensor]) -> None:
    files = {key: f"{key.split('.')[0]}.safetensors" for key in state}
    Path("shards").mkdir()
    for name in set(files.values()):
        save_file({key: state[key] for key in state if files[key] == name}, f"shards/{name}")
    index = {"metadata": {}, "weight_map": files}
    Path("shards/model.safetensors.index.json").write_text(json.dumps(index) + "\n")


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    os.chdir(FIXTURES)
    state, other = network().state_dict(), network(-1).state_dict()
    Path("net.json").write_text(json.dumps(MODEL) + "\n")
    save_file(state, "expected.safetensors")
    write_shards(state)

    nested = {"net": prefixed("module.", views(state)), **training_state()}
    types = [torch.float16, torch.bfloat16, torch.float64]
    narrow = {key: value.to(types[i % 3]) for i, (key, value) in enumerate(views(state).items())}
    torch.save(state, "plain.pth")
    torch.save(narrow, "narrow.pth")
    torch.save(nested, "nested.pth")
    torch.save(nested, "legacy.pth", _use_new_zipfile_serialization=False)
    torch.save([views(state), 7], "protocol-5.pth", pickle_protocol=5)
    torch.save(network(), "module.pth")
    torch.save({"model": state, "ema": prefixed("module.", other)}, "two.pth")
    lightning = {
        "epoch": 3,
        "pytorch-lightning_version": "2.5.0",
        "state_dict": prefixed("model._orig_mod.", state),
        "callbacks": {"ModelCheckpoint{'monitor': 'loss'}": {"best_model_score": torch.ones(())}},
    }
    torch.save(lightning, "lightning.ckpt")


if __name__ == "__main__":
    main()
