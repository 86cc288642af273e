"""Records which operation made each element of each tensor, while a neuron runs on small inputs.

Every tensor has a *shadow* of codes: a record's number, and a place in that record's result.
Whatever moves elements about is done to the shadow too, so a view shares its base's shadow as it
shares its memory. An `autograd.Function` is recorded by running its backward on a marked gradient.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from ..graph import Inexpressible
from ..standins import READERS
from ..values import map_tensors, name_of, tensors_in
from .ops import OPERATORS, PlainDispatchMode, builder_of, cast, operator_name
from .terms import Term, call, number

PLACE_BITS = 32
LONGEST_TABLE = 16  # that a step may look values up in
COPIES = {"stack", "cat", "repeat", "flip", "roll", "_unsafe_view"}
FILLS = {"zero", "new_zeros", "new_ones", "new_full", "new_empty", "new_empty_strided"}
FILLS |= {"zeros_like", "ones_like", "full_like", "empty_like"}
LINEAR_MAPS = {"linear", "conv1d", "conv2d"}
BRANCHES = "it looks at a tensor's values, as a branch or .item() does"
# On the meta device a setting has no value, and a plan needs none. The rest count as 0.5.
PLACEHOLDERS = {"": 0.0, "v_leak": 0.0, "v_reset": 0.0, "graded_spikes_factor": 1.0}


@dataclass(eq=False)
class Held:
    """Values that do not come from the input."""

    source: Tensor | None  # as the module has it; None if they were made during the run
    values: Tensor  # flat
    needs_gradient: bool = False


@dataclass(eq=False)
class LinearMap:
    kind: str
    weight: Tensor
    bias: Tensor | None
    options: dict[str, Any]


@dataclass(eq=False)
class Record:
    kind: str  # input, held, seed, elementwise, gradient, map, mix or refused
    operands: list[Tensor] = field(default_factory=list)  # their codes
    detail: Any = None
    size: int = 0
    serial: int = 0  # counts the operations before it
    owner: nn.Module | None = None  # whose code it was
    calls: int = 0  # a bit for each input that it depends on
    is_learned: bool = False
    flows: bool = False  # a gradient could pass through it


def _with_terms(build: Any, args: Any, kwargs: Any, *terms: Term) -> Term:
    found = iter(terms)
    args, kwargs = map_tensors(lambda _: next(found), (args, kwargs))
    return build(*args, **kwargs)


def _masked(old: Term, mask: Term, new: Term) -> Term:
    return call("where", mask, new, old)


def _count(test: str, value: Term, *bounds: Term) -> Term:
    return sum((call(test, value, bound) for bound in bounds), number(0))


def _looked_up(index: Term, *table: Term) -> Term:
    found = table[-1]
    for at in reversed(range(len(table) - 1)):
        found = call("where", call("==", index, at), table[at], found)
    return found


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class Recorder(PlainDispatchMode):
    def __init__(self, keys: dict[int, str]) -> None:
        super().__init__()
        self.records: list[Record] = []
        self.owner: nn.Module | None = None
        self.sources: dict[int, Tensor] = {}  # of each stand-in, by its id
        self.has_function = False
        self.touched: set[int] = set()  # the ids of the tensors that operators were given
        self._keys = keys
        self._shadows: dict[int, tuple[Tensor, Tensor]] = {}  # beside its tensor, by that one's id
        self._by_place: dict[object, Tensor] = {}
        self._stand_ins: dict[int, Tensor] = {}
        self._edges: dict[
            tuple[Any, int], Tensor
        ] = {}  # the codes at each edge of autograd's graph
        self._settled: set[Any] = set()
        self._maps: dict[object, LinearMap] = {}
        self._serial = 0
        self._function: Record | None = None  # whose backward is running
        self._suspended = False

    # ---- Shadows -------------------------------------------------------------------------------

    @contextmanager
    def suspended(self, is_so: bool = True) -> Iterator[None]:
        before, self._suspended = self._suspended, is_so
        try:
            yield
        finally:
            self._suspended = before

    @contextmanager
    def _listening(self) -> Iterator[None]:
        """If the mode is thereby entered twice, the outer one hears only suspended calls."""
        with self.suspended(False), self:
            yield

    def records_in(self, codes: Tensor) -> list[Record]:
        if codes.numel() == 0:
            return []
        first, last = (int(end) >> PLACE_BITS for end in codes.aminmax())
        numbers = [first] if first == last else (codes >> PLACE_BITS).unique().tolist()
        return [self.records[number] for number in numbers]

    def _add(self, record: Record, shape: tuple[int, ...]) -> Tensor:
        """Returns the codes of its result."""
        for source in (r for codes in record.operands for r in self.records_in(codes)):
            record.calls |= source.calls
            record.is_learned |= source.is_learned
            record.flows |= source.flows
        like = self._function
        record.serial, record.owner = (
            (like.serial, like.owner) if like else (self._serial, self.owner)
        )
        record.size = torch.Size(shape).numel()
        first = len(self.records) << PLACE_BITS
        self.records.append(record)
        return torch.arange(first, first + record.size).view(shape)

    def _elementwise(self, build: Any, operands: list[Tensor], kind: str = "elementwise") -> Tensor:
        spread = torch.broadcast_tensors(*operands)
        return self._add(Record(kind, [own.flatten() for own in spread], build), spread[0].shape)

    def _bind(self, tensor: Tensor, shadow: Tensor) -> None:
        self._shadows[id(tensor)] = tensor, shadow
        self._by_place[_place(tensor)] = shadow

    def _give(self, tensor: Tensor, codes: Tensor) -> None:
        """What a mask or a sum has made smaller keeps the codes of all elements."""
        if codes.shape != tensor.shape:
            self._bind(tensor, codes.clone())
        elif id(tensor) in self._shadows and self._shadows[id(tensor)][1].shape == codes.shape:
            self._shadows[id(tensor)][1].copy_(codes)
        else:
            self._bind(tensor, torch.empty_like(tensor, dtype=torch.int64).copy_(codes))

    def _hold(self, tensor: Tensor, source: Tensor | None = None) -> None:
        record = Record("held", detail=Held(source, tensor.detach().flatten().clone()))
        record.detail.needs_gradient = source is not None and source.requires_grad
        record.is_learned = isinstance(source, nn.Parameter)
        record.flows = record.is_learned and tensor.requires_grad
        self._give(tensor, self._add(record, tensor.shape))

    def stand_in(self, tensor: Tensor) -> Tensor:
        """A copy on the CPU of a tensor that is older than the run, so that it is left alone."""
        if id(tensor) in self._shadows or type(tensor) not in (Tensor, nn.Parameter):
            return tensor
        if id(tensor) not in self._stand_ins:
            with self.suspended():
                self._stand_ins[id(tensor)] = self._copy(tensor)
        return self._stand_ins[id(tensor)]

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.numel() and _place(tensor) in self._by_place:  # as autograd has saved it
            self._bind(tensor, self._by_place[_place(tensor)])
            return tensor
        if tensor.is_meta:
            role = self._keys.get(id(tensor), "").rpartition(".")[2]
            copy = torch.full(tensor.shape, PLACEHOLDERS.get(role, 0.5)).to(tensor.dtype)
        else:
            copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        self.sources[id(copy.requires_grad_(tensor.requires_grad))] = tensor
        self._hold(copy, tensor)
        return copy

    def feed(self, values: Tensor, call_number: int) -> Tensor:
        """Marks the input of a call."""
        with self.suspended():
            inputs = values.clone()
            record = Record("input", detail=call_number, calls=1 << call_number, flows=True)
            self._give(inputs, self._add(record, inputs.shape))
        return inputs

    def _shadow(self, tensor: Tensor) -> Tensor:
        node = tensor.grad_fn
        if isinstance(node, BackwardCFunction) and node not in self._settled:
            self._settle(tensor, node)
        return self._shadows[id(tensor)][1]

    def read(self, tensor: Tensor) -> Tensor:
        """Its codes as they are now."""
        tensor = self.stand_in(tensor)
        with self.suspended():
            codes = self._shadow(tensor).clone()
            if tensor.requires_grad:
                self._edges.setdefault((tensor.grad_fn, tensor.output_nr), codes)
            elif not self._function and any(own.flows for own in self.records_in(codes)):
                codes = self._elementwise(partial(call, "detach"), [codes])
                self.records[-1].flows = False
            return codes

    def has_made(self, value: Any) -> bool:
        """Whether it is a tensor that depends on the input."""
        found = self._shadows.get(id(value))
        return found is not None and any(own.calls for own in self.records_in(found[1]))

    def is_fixed(self, codes: Tensor) -> bool:
        return not any(own.calls or own.is_learned for own in self.records_in(codes))

    # ---- autograd.Function ---------------------------------------------------------------------

    def _source_of(self, edge: tuple[Any, int]) -> Tensor:
        if hasattr(edge[0], "variable"):
            return self.read(edge[0].variable)
        for tensor, _ in [] if edge in self._edges else list(self._shadows.values()):
            if (tensor.grad_fn, tensor.output_nr) == edge:
                self.read(tensor)
        if edge not in self._edges:
            raise Inexpressible("an argument of its autograd.Function was not made in the step")
        return self._edges[edge]

    def _settle(self, output: Tensor, node: Any) -> None:
        self._settled.add(node)
        self.has_function = True
        value = self._shadows[id(output)][1].clone()
        sources = [self._source_of(edge) for edge in node.next_functions if edge[0] is not None]
        made = max(self.records_in(value), key=lambda record: record.serial)
        outer, self._function = self._function, made
        try:
            seed = torch.ones_like(output, requires_grad=False)
            self._give(seed, self._add(Record("seed", calls=made.calls or 1), seed.shape))
            operands = [value, self.read(seed)]
            with torch.no_grad(), self._listening():
                given = node.apply(seed)
            given = given if isinstance(given, tuple) else (given,)
            wanted = [g for g, needs in zip(given, node.needs_input_grad, strict=False) if needs]
            for source, gradient in zip(sources, wanted, strict=False):
                operands += [] if gradient is None else [source, self.read(gradient)]
            codes = self._elementwise(None, operands, "gradient")
            self._bind(output, torch.empty_like(output, dtype=torch.int64).copy_(codes))
        finally:
            self._function = outer

    # ---- Operators -----------------------------------------------------------------------------

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._suspended:
            return func(*args, **kwargs or {})
        with self.suspended():
            return self._operator(func, args, kwargs or {})

    def _operator(self, func: Any, args: Any, kwargs: Any) -> Any:
        op = operator_name(func)
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Inexpressible("it draws random numbers")
        if op == "lift_fresh":
            self._hold(args[0])
            return args[0]
        args, kwargs = map_tensors(self.stand_in, (args, kwargs))
        self.touched.update(map(id, tensors_in([args, kwargs])))
        result = NotImplemented if op in OPERATORS else self._by_parts(func, args, kwargs)
        if result is not NotImplemented:
            return result
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return self._view(func, args, kwargs)
        operands = [] if op in FILLS else [self.read(t) for t in tensors_in([args, kwargs])]
        result = func(*args, **kwargs)
        if not (op in FILLS or self._follow(func, args, kwargs, operands, result)):
            if not all(map(self.is_fixed, operands)):
                return self._refuse(op, operands, result)
            operands = []
        for tensor in [] if operands else tensors_in(result):
            self._hold(tensor)
        self._serial += bool(operands) and not self._function
        return result

    def _by_parts(self, func: Any, args: Any, kwargs: Any) -> Any:
        """For a library's own operator, and for what a backward calls without autograd's help."""
        with self._listening():
            if func.namespace == "aten":
                return func.decompose(*args, **kwargs)
            return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        # Autograd detaches a Function's output to save it, before its backward could be run.
        is_same = operator_name(func) == "detach"
        shadow = self._shadows[id(args[0])][1] if is_same else self._shadow(args[0])
        if shadow.shape != args[0].shape and not is_same and not self._function:
            raise Inexpressible("it reshapes what a mask has picked")
        is_same |= shadow.shape != args[0].shape
        result = func(*args, **kwargs)
        views = shadow if is_same else func(shadow, *args[1:], **kwargs)
        for tensor, view in zip(tensors_in(result), tensors_in(views), strict=True):
            self._bind(tensor, view)
        return result

    def _follow(self, func: Any, args: Any, kwargs: Any, codes: list[Tensor], result: Any) -> bool:
        """Gives the result its shadow, if there is a way to."""
        op, output = operator_name(func), next(iter(tensors_in(result)), None)
        if output is None or not codes:
            return False
        if build := builder_of(func, output):
            blank = map_tensors(lambda _: torch.empty(0), (args, kwargs))
            found = self._elementwise(partial(_with_terms, build, *blank), codes)
        elif op in COPIES:
            given = iter(codes)
            found = func(*map_tensors(lambda _: next(given), args), **kwargs)
        else:
            found = self._special(op, args, kwargs, codes, output)
        if found is not None:
            self._give(output, found)
        return found is not None

    def _special(
        self, op: str, args: Any, kwargs: Any, codes: list[Tensor], output: Tensor
    ) -> Tensor | None:
        if op in ("clone", "_to_copy", "copy") or (op == "fill" and len(codes) == 2):
            source = tensors_in(args)[-1].dtype
            found = codes[-1].expand(output.shape) if len(codes) == 2 else codes[0]
            if source == torch.bool or output.is_floating_point():
                return found
            return self._elementwise(partial(cast, source=source, target=output.dtype), [found])
        if op == "fill":
            return self._elementwise(lambda _: call("+", args[1], 0), codes)
        if op in ("index", "index_put") and len(args[1]) == 1 and not any(args[3:]):
            return self._indexed(codes, args[1][0].dtype == torch.bool)
        if op == "bucketize" and len(codes[-1]) <= LONGEST_TABLE:
            test = ">=" if kwargs.get("right") else ">"
            return self._elementwise(partial(_count, test), [codes[0], *codes[1]])
        if op in ("mm", "addmm") and not any(own.calls for own in self.records_in(codes[-2])):
            return self._add(Record("mix", codes), output.shape)
        if op == "sum" and self._function and output.numel() == 1:  # for a parameter's gradient
            return codes[0]
        return None

    def _indexed(self, codes: list[Tensor], by_mask: bool) -> Tensor | None:
        if by_mask and codes[0].shape == codes[1].shape:
            return codes[0] if len(codes) == 2 else self._elementwise(_masked, codes)
        if (
            not by_mask
            and len(codes) == 2
            and codes[0].dim() == 1
            and len(codes[0]) <= LONGEST_TABLE
        ):
            return self._elementwise(_looked_up, [codes[1], *codes[0]])
        return None

    def _refuse(self, op: str, operands: list[Tensor], result: Any) -> Any:
        """A single number may be a statistic that the output never reads."""
        why = f"its step calls {op}, which is not elementwise"
        if op in ("_local_scalar_dense", "equal", "is_nonzero"):
            raise Inexpressible(BRANCHES)
        for tensor in tensors_in(result):
            if tensor.numel() > 1:
                raise Inexpressible(why)
            self._give(tensor, self._add(Record("refused", operands, why), tensor.shape))
        return result

    def linear_map(self, func: Any, kind: str, args: Any, kwargs: Any) -> Tensor:
        names = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
        options = dict(zip(names, args, strict=False)) | kwargs
        inputs, weight, bias = (options.pop(name, None) for name in names[:3])
        if any(own is not None and id(own) not in self.sources for own in (weight, bias)):
            raise Inexpressible("the weight of its linear map is computed, not stored")
        found = LinearMap(kind, self.sources[id(weight)], self.sources.get(id(bias)), options)
        found = self._maps.setdefault((id(weight), id(bias), repr(options)), found)
        codes = self.read(inputs)
        self.touched.add(id(inputs))
        with self.suspended():
            result = func(*args, **kwargs)
            record = Record("map", [codes], found, is_learned=True, flows=True)
            self._give(result, self._add(record, result.shape))
        self._serial += 1
        return result

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _Functions(self), self:
            yield


class _Functions(TorchFunctionMode):
    """What must be seen before autograd does, or never reaches an operator."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self._recorder, name_of(func)
        if recorder._suspended:
            return func(*args, **kwargs or {})
        args, kwargs = map_tensors(recorder.stand_in, (args, kwargs or {}))
        if name in LINEAR_MAPS:
            return recorder.linear_map(func, name, args, kwargs)
        if name == "requires_grad_":  # Norse asks that of its starts, and does nothing with it
            with recorder.suspended():
                for record in recorder.records_in(recorder.read(args[0])):
                    if record.kind == "held":
                        record.detail.needs_gradient = False
        if name == "data":
            return args[0].detach()
        if name in READERS:
            codes = recorder.read(args[0])
            with recorder.suspended():
                if not recorder.is_fixed(codes):
                    raise Inexpressible(BRANCHES)
                return func(*args, **kwargs)
        return func(*args, **kwargs)
