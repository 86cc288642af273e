"""One of two torchrun workers. Each compares its compiled replica with an uncompiled one."""

import contextlib
import copy
import tempfile

import torch
import torch.distributed as dist
from networks import Residual, SnnTorchNet
from spikefit_convert import convert
from support import FRAMES, IMAGES, Case, reset, weighted
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel


def train(case, module, shape, loss, ddp, **options):
    compiled, eager = case.compiled(module, shape, check=True, **options)
    net = DistributedDataParallel(compiled, **ddp)
    judge = DistributedDataParallel(eager, **ddp)
    start = copy.deepcopy(judge.state_dict())
    optimizers = [
        ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam, lr=0.01, eps=1e-3),
        torch.optim.Adam(judge.parameters(), lr=0.01, eps=1e-3),
    ]
    for step in range(4):
        for accumulates in (True, False):
            x = torch.randn(shape)
            for replica, inputs in ((net, x), (judge, x.double())):
                reset(replica)
                with replica.no_sync() if accumulates else contextlib.nullcontext():
                    loss(replica(inputs)).backward()
        case.assert_same_gradients(net, judge)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
    case.assert_same_state(net, judge, start)
    mine = torch.cat([parameter.detach().flatten() for parameter in net.parameters()])
    both = [torch.empty_like(mine) for _ in range(2)]
    dist.all_gather(both, mine)
    case.assertTrue(torch.equal(*both))


def main():
    dist.init_process_group("gloo")
    case = Case()
    case.setUp()
    torch.manual_seed(dist.get_rank())
    train(case, SnnTorchNet(), IMAGES, weighted, {})
    train(case, Residual(), FRAMES, weighted, {"gradient_as_bucket_view": True}, time_axis=0)
    partly_used = Residual()
    partly_used.spare = torch.nn.Linear(2, 2)
    train(case, partly_used, FRAMES, weighted, {"find_unused_parameters": True}, time_axis=0)
    with tempfile.TemporaryDirectory() as folder:
        case.assertIsNotNone(
            convert(Residual(), torch.randn(FRAMES), folder, time_axis=0).agreement
        )
    print(f"rank {dist.get_rank()} agrees", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
