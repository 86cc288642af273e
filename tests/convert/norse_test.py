"""Norse's networks, whose state is passed from call to call."""

import torch
from support import STEPS, Case, Net
from torch import Tensor, nn

# Norse 1.1 decorates its functions with what PyTorch has since dropped.
if not hasattr(torch.jit, "script"):
    torch.jit.script = lambda function: function

import norse.torch as norse
from norse.torch.functional.reset import reset_subtract


def box_net() -> nn.Module:
    fast = torch.tensor(500.0)
    return norse.SequentialState(
        nn.Conv2d(2, 8, 3, groups=2),
        norse.LIFBoxCell(norse.LIFBoxParameters(tau_mem_inv=fast, v_th=torch.tensor(0.25))),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(72, 4),
        norse.LIBoxCell(norse.LIBoxParameters(fast, torch.tensor(0.1))),
    )


def run_steps(net: nn.Module, inputs: Tensor) -> Tensor:
    state, outputs = None, []
    for frame in inputs.unbind(1):
        output, state = net(frame, state)
        outputs.append(output)
    return torch.stack(outputs, 1)


class Norse(Case):
    def test_box_cells_convert_train_and_load_back(self) -> None:
        net, inputs = box_net(), torch.randn(4, STEPS, 2, 8, 8)
        settings = {"optimizer": {"lr": 0.01}, "loss": {"over_time": "max"}}
        options = {"timesteps": STEPS, "encoding": "sequence", "settings": settings}
        result = self.convert(net, inputs[:, 0], **options)
        self.assertEqual(self.layers["1"]["surrogate"], {"type": "fast_sigmoid", "slope": 1})
        self.round_trip(result, net, box_net(), run_steps, inputs)

    def test_a_membrane_on_the_threshold_does_not_fire(self) -> None:
        p = norse.LIFBoxParameters(tau_mem_inv=torch.tensor(0.5), reset_method=reset_subtract)
        net = norse.SequentialState(norse.LIFBoxCell(p, dt=1.0), nn.Linear(8, 3))
        self.convert(net, torch.randint(0, 4, (4, 8)), timesteps=STEPS)

    def test_a_lifted_net_and_a_maximum_over_time(self) -> None:
        net = Net(lambda s, x: torch.max(s.net(x)[0], 0)[0], net=norse.Lift(box_net()))
        model = self.convert(net, torch.randn(STEPS, 3, 2, 8, 8), time_axis=0).model
        self.assertEqual(model["loss"]["over_time"], "max")

    def test_refusals(self) -> None:
        inputs = torch.randn(3, 5)
        cells = norse.CobaLIFCell(5, 5), norse.LIFCell(norse.LIFParameters(method="heaviside"))
        for cell, why in zip(cells, ["map is computed", "no gradient"], strict=True):
            net = norse.SequentialState(nn.Linear(5, 5), cell)
            self.refuses(net, inputs, f'"1" ({type(cell).__name__})', why, timesteps=STEPS)
        forgetful = Net(lambda s, x: s.cell(x)[0], cell=norse.LIBoxCell())
        self.refuses(forgetful, inputs, "its state is reset", timesteps=STEPS)
        learned = norse.LIBoxCell(norse.LIBoxParameters(torch.tensor(9.0, requires_grad=True)))
        self.refuses(norse.SequentialState(learned), inputs, "no module's", timesteps=STEPS)
