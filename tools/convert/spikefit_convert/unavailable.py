"""What stands where a module would have left a value that spikefit does not keep."""

from typing import Any

import torch
from torch import Tensor

from .graph import ConversionError
from .values import map_tensors, name_of, tensors_in

# The libraries' resets, and PyTorch's handling of buffers, go through these.
COPIES = {
    *("clone", "detach", "detach_", "data", "copy_", "contiguous", "to", "cpu", "cuda", "float"),
    *("double", "half", "bfloat16", "type", "share_memory_"),
}
QUESTIONS = {
    *("zeros_like", "empty_like", "size", "dim", "numel", "nelement", "element_size", "stride"),
    *("is_floating_point", "is_complex", "is_contiguous", "data_ptr", "untyped_storage"),
}


class Unavailable(Tensor):
    """An empty tensor that may be copied, moved or reset, and says why it cannot be read."""

    why: str
    plain: Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, operands = name_of(func), (args, kwargs or {})
        why = next(tensor.why for tensor in tensors_in(operands) if isinstance(tensor, cls))
        if name not in COPIES | QUESTIONS and getattr(func, "__name__", "") != "__get__":
            raise ConversionError(why)
        args, kwargs = map_tensors(lambda tensor: getattr(tensor, "plain", tensor), operands)
        result = func(*args, **kwargs)
        return unavailable(why, result) if name in COPIES and isinstance(result, Tensor) else result

    def __repr__(self, **_: Any) -> str:
        return f"<unavailable: {self.why}>"

    def __reduce_ex__(self, _: Any) -> Any:
        return unavailable, (self.why, self.plain)

    def __deepcopy__(self, _: Any) -> "Unavailable":
        return unavailable(self.why, self.plain)


def unavailable(why: str, like: Tensor) -> Unavailable:
    plain = torch.empty(0, dtype=like.dtype, device=like.device)
    result = plain.as_subclass(Unavailable)
    result.why, result.plain = why, plain
    return result
