"""Trains an snnTorch network on Fashion-MNIST in an ordinary PyTorch loop, through spikefit.

    python docs/examples/fashion.py FOLDER

FOLDER holds the data set's four .gz files, as Debian's dataset-fashion-mnist has them in
/usr/share/datasets/fashion-mnist, or torchvision in FashionMNIST/raw.
"""

import argparse
import gzip
from pathlib import Path

import snntorch as snn
import spikefit
import torch
from snntorch import functional as SF
from snntorch import utils
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

STEPS = 4


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            snn.Leaky(beta=0.5, init_hidden=True),
            nn.MaxPool2d(2),
            nn.Conv2d(32, 64, 3, padding=1),
            nn.BatchNorm2d(64),
            snn.Leaky(beta=0.5, init_hidden=True),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(64 * 7 * 7, 10),
        )

    def forward(self, images: Tensor) -> Tensor:
        utils.reset(self.layers)
        return torch.stack([self.layers(images) for _ in range(STEPS)])


def read(folder: Path, part: str, limit: int | None) -> TensorDataset:
    def values(name: str, header: int) -> Tensor:
        data = bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    images, labels = values("images-idx3", 16).view(-1, 1, 28, 28), values("labels-idx1", 8)
    return TensorDataset(images[:limit] / 255, labels[:limit].long())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--limit", type=int, metavar="N", help="take only N images of each part")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training = DataLoader(read(options.folder, "train", options.limit), 64, shuffle=True)
    testing = DataLoader(read(options.folder, "t10k", options.limit), 250)

    net = Net().to(device)
    net = spikefit.compile(net, next(iter(training))[0], budget="64MiB")  # the only changed line

    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
    criterion = SF.ce_rate_loss()
    for epoch in range(1, options.epochs + 1):
        net.train()
        for images, labels in training:
            loss = criterion(net(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        net.eval()
        correct = 0
        with torch.no_grad():
            for images, labels in testing:
                correct += int((net(images.to(device)).mean(0).argmax(1).cpu() == labels).sum())
        print(
            f"epoch {epoch}: loss {loss.item():.3f}, accuracy {correct / len(testing.dataset):.1%}"
        )


if __name__ == "__main__":
    main()
