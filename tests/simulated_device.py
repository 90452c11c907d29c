"""A GPU that exists only as bookkeeping, so that placement and memory can be tested on a CPU.

All tensors really live on the CPU. A tag on a tensor's storage says that it is "on cuda:0", and two
PyTorch modes keep up the pretence: one answers questions about devices and does the transfers, the
other hands tags on to results, counts their bytes, and refuses to mix devices. It shows nothing of
a real GPU's kernels, rounding or speed.
"""

import contextlib
import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_aten = torch.ops.aten
_TAKE_CPU_INDICES = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "release")


class Device:
    """`used` and `peak` count bytes. An allocation beyond `capacity` runs out of memory."""

    def __init__(self):
        self.used = self.peak = 0
        self.capacity = float("inf")

    def claim(self, tensor):
        storage = tensor.untyped_storage()
        if not is_on_device(tensor):
            size = storage.nbytes()
            if self.used + size > self.capacity:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
            self.used += size
            self.peak = max(self.peak, self.used)
            storage.release = weakref.finalize(storage, self._free, size)
        return tensor

    def _free(self, size):
        self.used -= size


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, device, upload):
        ctx.device, ctx.upload = device, upload
        with _disable_current_modes():
            copy = tensor.clone()
        return device.claim(copy) if upload else copy

    @staticmethod
    def backward(ctx, gradient):
        return _Transfer.apply(gradient, ctx.device, not ctx.upload), None, None


class _Placement(TorchFunctionMode):
    """What Python code sees: `.device`, `.to`, `.cpu`, `.numpy` and `device=`."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        tensor = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if tensor is not None and not tensor.is_meta:
            here = is_on_device(tensor)
            if name == "__get__":
                answers = {"device": GPU if here else CPU, "is_cpu": not here, "is_cuda": here}
                if (attribute := getattr(function.__self__, "__name__", "")) in answers:
                    return answers[attribute]
            elif name in ("numpy", "__array__") and here:
                raise TypeError("can't convert cuda:0 device type tensor to numpy.")
            elif name == "cpu":
                return self._move(tensor, False)
            elif name in ("to", "type_as"):
                return self._to(tensor, args[1:], kwargs)
            elif name == "new_tensor":
                kwargs.setdefault("device", GPU if here else CPU)
            elif name == "__setitem__" and isinstance(args[2], int | float):
                args = (tensor, args[1], torch.tensor(args[2], dtype=tensor.dtype))
        if name not in ("device", "_parse_to") and "cuda" in str(kwargs.get("device")):
            return self._move(function(*args, **kwargs | {"device": CPU}), True)
        return function(*args, **kwargs)

    def _to(self, tensor, args, kwargs):
        upload, dtype = is_on_device(tensor), tensor.dtype
        for value in (*args, kwargs.get("device"), kwargs.get("dtype")):
            if isinstance(value, torch.Tensor):
                upload, dtype = is_on_device(value), value.dtype
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, str | torch.device):
                upload = "cuda" in str(value)
        return self._move(tensor.to(dtype, copy=kwargs.get("copy", False)), upload)

    def _move(self, tensor, upload):
        if is_on_device(tensor) == upload:
            return tensor
        return _Transfer.apply(tensor, self.device, upload)


class _Kernels(TorchDispatchMode):
    """CUDA's rule: all inputs on one device, apart from scalars, indices and a copy's source."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, bound = kwargs or {}, (args, kwargs)
        if function.overloadpacket in _TAKE_CPU_INDICES:
            bound = (args[0], [i for i in args[1] if i is not None and is_on_device(i)], args[2:])
        elif function.overloadpacket is _aten.copy_:
            bound = args[0]
        tensors = [t for t in tree_leaves(bound) if isinstance(t, torch.Tensor) and not t.is_meta]
        sides = {is_on_device(t) for t in tensors if t.ndim or is_on_device(t)}
        if len(sides) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {function}.")
        outputs = function(*args, **kwargs)
        if sides == {True}:
            for output in tree_leaves(outputs):
                if isinstance(output, torch.Tensor):
                    self.device.claim(output)
        return outputs


@contextlib.contextmanager
def simulated():
    """Inside, `device="cuda"` works."""
    device = Device()
    with _Placement(device), _Kernels(device):
        yield device
