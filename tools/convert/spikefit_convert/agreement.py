"""What it takes for spikefit and a module to agree, whichever way spikefit is run."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .graph import ConversionError, Shape
from .network import Network
from .pieces import ModuleSide, Piece, pieces_of, return_freed_memory
from .results import Result

OUTPUT_TOLERANCE = 1e-4  # of the largest output
FLIPPED_SHARE = 1e-4  # of a layer's neurons
GRADIENT_TOLERANCE = 2e-3  # of a tensor's norm
ATTEMPTS = 3
MOST_SAMPLES = 8  # that are made up
WATCHED = 4096  # elements of a larger output that the loss leans on, so that few flips matter
MIB = 1 << 20

Tensors = dict[str, Tensor]  # gradients, and the new values of the tensors that have none


@dataclass
class Agreement:
    """How closely spikefit followed the module."""

    output_error: float  # over the largest output
    spikes: int
    flipped: int  # neurons, each in one sample, whose spikes differ
    gradient_error: float | None  # of the worst tensor; None if it could not be measured


def each_piece(network: Network, budget: int) -> Iterator[tuple[Piece, bool]]:
    """Those that fit the budget, and whether their gradients do. Several show their progress."""
    pieces = pieces_of(network, budget)
    for number, piece in enumerate(pieces, 1):
        forward, both = (piece.bytes_to_check(network.samples or 2, g) for g in (False, True))
        if both > budget:
            what = "outputs and gradients" if forward > budget else "gradients"
            network.notes.append(
                f"the {what} of {piece.name} were not compared with the module's: PyTorch would "
                f"need a budget of about {-(-both // MIB)}MiB for that"
            )
        if forward > budget:
            continue
        if len(pieces) > 1:
            line = f"spikefit: checking piece {number} of {len(pieces)}, {piece.name}"
            print(line, file=sys.stderr, flush=True)
        yield piece, both <= budget
        return_freed_memory()


def compact(spikes: Tensor) -> Tensor:
    """As truth values, unless they are counts, graded or signed."""
    bits = spikes.bool()
    return bits if bool((spikes == bits).all()) else spikes.detach().clone()


def count_flips(side: ModuleSide, where: str) -> int:
    """Rounding can tip a membrane over its threshold, but only now and then."""
    for name in side.spikes:
        if side.steps_seen.get(name) != side.network.timesteps:
            raise ConversionError(f'{where}"{name}" takes another number of steps than was traced')
        flips = side.flips[name]
        if int(flips.sum()) > 1 + FLIPPED_SHARE * flips.numel():
            raise ConversionError(
                f'{where}the result first differs from the module at "{name}", in '
                f"{int(flips.sum())} of {flips.numel()} neurons. Does the module compute something "
                "else than was traced, or does the input put membranes on the threshold?"
            )
    return sum(int(flips.sum()) for flips in side.flips.values())


def without_flips(side: ModuleSide, result: Result, theirs: Tensor, ours: Tensor) -> Tensor:
    """A flipped spike resets its own neuron, so that membrane is taken from the module."""
    if result.node.type != "membrane" or result.node.name not in side.flips:
        return ours
    flipped = side.flips[result.node.name][:, None].expand(-1, side.network.timesteps, -1)
    return torch.where(result.layout.arrange(flipped.float()) != 0, theirs.detach(), ours)


def output_error(pairs: Iterable[tuple[Tensor, Tensor]], where: str) -> float:
    """Of the module's tensors and spikefit's."""
    sizes = [torch.stack([(a.detach() - b).abs().max(), a.detach().abs().max()]) for a, b in pairs]
    difference, largest = torch.stack(sizes).amax(0).tolist()
    error = difference / max(largest, 1e-30)
    if not error <= OUTPUT_TOLERANCE:
        raise ConversionError(
            f"{where}the result's outputs differ from the module's by {error:.2g} of the largest; "
            "does the module compute something else than was traced?"
        )
    return error


def sparse_noise(shape: Shape, generator: torch.Generator) -> Tensor:
    """Between 0 and 1 in `WATCHED` elements, or in all if there are no more."""
    noise = torch.zeros(shape, device="cpu").flatten()
    places = torch.randint(len(noise), (WATCHED,), generator=generator, device="cpu")
    places = places if len(noise) > WATCHED else torch.arange(len(noise), device="cpu")
    noise[places] = torch.rand(len(places), generator=generator, device="cpu")
    return noise.view(shape)


def jittered(tensors: Tensors) -> Tensors:
    """Each element is off by about a millionth."""
    generator = torch.Generator().manual_seed(0)

    def shaken(tensor: Tensor) -> Tensor:
        noise = torch.normal(0, 1e-6, tensor.shape, generator=generator).to(tensor.device)
        return tensor + noise.mul_(tensor.detach())

    return {key: shaken(tensor) for key, tensor in tensors.items()}


def _errors(piece: Piece, ours: Tensors, theirs: Tensors, rounding: float) -> dict[str, float]:
    """`ours` is overwritten, since the tensors may be too large for one more."""
    errors = {}
    for node in piece.nodes:
        tensors = node.keyed
        for key, tensor in tensors.items():
            if key in errors:  # a shared weight
                continue
            if not theirs[key].norm().isfinite():
                raise ConversionError(f'in a step of training, the module\'s "{key}" is not finite')
            # A bias before a norm has a gradient of rounding alone, so the layer sets a floor.
            kin = [k for k, other in tensors.items() if other.requires_grad == tensor.requires_grad]
            floor = 0.1 * max(float(theirs[k].norm()) for k in kin)
            floor += rounding * float(tensor.detach().norm()) + 1e-30
            is_own = ours[key].data_ptr() == tensor.data_ptr()  # a frozen weight
            difference = ours[key] - theirs[key] if is_own else ours[key].sub_(theirs[key])
            error = difference.norm() / max(float(theirs[key].norm()), floor)
            errors[key] = float(error.nan_to_num(nan=torch.inf))
    return errors


def compare_steps(
    network: Network,
    piece: Piece,
    attempt: Callable[[int], tuple[Tensors, Tensors, Callable[[], Tensors]]],
    rounding: float = 0.0,
) -> float | None:
    """Passes on the first input on which no spike flips.

    An attempt gives spikefit's step, the module's, and a way to repeat that with jittered weights.
    `rounding` is the share of a tensor's norm below which spikefit's gradient is not known.
    """
    is_sensitive = False
    for number in range(ATTEMPTS):
        ours, theirs, shaken = attempt(number)
        errors = _errors(piece, ours, theirs, rounding)
        if max(errors.values()) <= GRADIENT_TOLERANCE:
            return max(errors.values())
        del ours
        is_sensitive |= (
            max(_errors(piece, shaken(), theirs, rounding).values()) > GRADIENT_TOLERANCE
        )
        del theirs, shaken
    if is_sensitive:
        network.notes.append(
            f"the gradients of {piece.name} could not be compared: the module's own change when "
            "its weights change by a millionth"
        )
        return None
    worst = max(errors, key=lambda key: errors[key])
    raise ConversionError(
        f'in a step of training the result differs from the module, most in "{worst}" (by '
        f"{errors[worst]:.2g} of its norm); does a hook change the module's gradients?"
    )


def note_overflows(side: ModuleSide) -> None:
    for name in sorted(side.overflows):
        note = (
            f'in snnTorch the surrogate of "{name}" gives NaN far below the threshold, where its '
            "exponential overflows; spikefit gives 0 there, and was compared with that"
        )
        if note not in side.network.notes:
            side.network.notes.append(note)
