"""What each rank runs for ranks_test.py: rank_program.py train FOLDER | fail | differ"""

import json
import sys
from pathlib import Path

import numpy as np
import spikefit
from support import batch, cross_entropy, small_plan, weights

SAMPLES = [7, 2, 7, 5]  # with two samples, one of three ranks has none


def train(world, zero):
    """Returns the losses, the weights and the plan."""
    plan = small_plan(budget=None, threads=None, batch=7, step="split", world=world, zero=zero)
    net, losses = spikefit.Net(plan, seed=1), []
    for seed, samples in enumerate(SAMPLES):
        images, labels = (
            np.array_split(each, world.size)[world.rank] for each in batch(seed, samples)
        )
        forward = net.forward(images)
        share, gradient = cross_entropy(forward.outputs[0], labels, samples)
        forward.backward([gradient])
        losses.append(world.gather(share).sum())
    return losses, weights(net), plan


def main(task, folder=None):
    with spikefit.World(ranks=3) as world:
        if task == "train":
            for zero in range(4):
                losses, values, plan = train(world, zero)
                name = Path(folder, f"{zero}-{world.rank}")
                np.savez(name, **values)
                facts = {"losses": losses, "zero": plan.zero, "kinds": plan.kinds}
                name.with_suffix(".json").write_text(json.dumps(facts))
        elif task == "fail" and world.rank == 1:
            raise ZeroDivisionError("the loader's own mistake")
        else:
            world.gather(np.zeros(1 + (task == "differ" and world.rank == 2)))


if __name__ == "__main__":
    main(*sys.argv[1:])
