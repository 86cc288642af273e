"""What each rank runs for ranks_test.py: rank_program.py FUNCTION [ARGUMENT]"""

import json
import sys
import time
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


def train_at_every_stage(folder):
    with spikefit.World(ranks=3) as world:
        for zero in range(4):
            losses, values, plan = train(world, zero)
            name = Path(folder, f"{zero}-{world.rank}")
            np.savez(name, **values)
            facts = {"losses": losses, "zero": plan.zero, "kinds": plan.kinds}
            name.with_suffix(".json").write_text(json.dumps(facts))


def fail():
    with spikefit.World() as world:
        if world.rank == 1:
            raise ZeroDivisionError("the loader's own mistake")
        world.gather(0)


def differ():
    with spikefit.World() as world:
        world.gather(np.zeros(1 + (world.rank == 2)))


def hang():
    """No rank ends by itself, so mpirun has no failure to end the job for."""
    world = spikefit.World(timeout=10)
    if world.rank != 1:
        try:
            world.gather(0)
        except spikefit.RankLost as error:
            print("caught:", error, flush=True)
    time.sleep(1000)


def join_a_communicator():
    from mpi4py import MPI

    rank = MPI.COMM_WORLD.rank
    with spikefit.World(communicator=MPI.COMM_WORLD.Split(rank % 2)) as world:
        gathered = world.gather(rank).tolist()
    assert MPI.COMM_WORLD.allgather(gathered) == [[0, 2], [1], [0, 2]]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
