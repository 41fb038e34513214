"""A second device for machines without one. Its tensors lie in the CPU's memory, and obey a GPU's rules."""

import contextlib

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fewlabels import devices

CPU, DEVICE = torch.device("cpu"), torch.device("xla", 0)  # any kind that this build of torch lacks
TAKE_BOTH = {
    "copy_",
    "_has_compatible_shallow_copy_type",
    "__set__",
    "__deepcopy__",
    "view_as",
    "expand_as",
    "reshape_as",
}
NEED_THE_HOST = {"numpy", "__array__"}
MAKE_FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor"}


class Misplaced(Exception):
    """A GPU would have refused this."""


def memory(tensor):
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def is_there(tensor):
    return getattr(memory(tensor), "is_there", False)


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def put_there(result):
    for tensor in tensors_in(result):
        memory(tensor).is_there = True
    return result


def is_ours(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == DEVICE.type


class PretendGPU(TorchFunctionMode):
    """Marks the memory of each tensor that is made on DEVICE or moved there, and refuses to mix it with the CPU's.

    As on a GPU, a CPU tensor may still serve as a single number, as an index, and as either end of `copy_`.
    """

    capturing = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "__get__" and function.__self__ is Tensor.device:
            return DEVICE if is_there(args[0]) else CPU
        if name in ("to", "cpu"):
            return self.move(*args, **kwargs) if name == "to" else self.move(args[0], CPU)
        inputs = tensors_in([args, kwargs])
        there = any(map(is_there, inputs))
        if there and name in NEED_THE_HOST:
            raise Misplaced(f"{name} of a tensor on the device")
        if name == "tolist":
            self.cross(name)
        if name in ("__getitem__", "__setitem__"):
            there = self.check_indexing(*args)
        elif there and name not in TAKE_BOTH and any(t.ndim and not is_there(t) for t in inputs):
            raise Misplaced(f"{name} got tensors on both devices")
        elif name in TAKE_BOTH:
            there = is_there(inputs[0])
        if kwargs.get("device") is not None:
            there, kwargs["device"] = is_ours(kwargs["device"]), CPU
        if there and name in MAKE_FROM_HOST_DATA:
            self.cross(name)
        if there and kwargs.get("generator") is not None:
            raise Misplaced(f"{name} got the CPU's generator")
        result = function(*args, **kwargs)
        return put_there(result) if there else result

    def move(self, tensor, *args, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (DEVICE if is_there(args[0]) else CPU, args[0].dtype)
        device = kwargs.pop("device", None)
        if args and isinstance(args[0], str | torch.device):
            device, args = args[0], (CPU, *args[1:])
        there = is_there(tensor) if device is None else is_ours(device)
        result = tensor.to(*args, **kwargs)
        if there != is_there(tensor):
            result = result.clone()
            if result.ndim:  # torch's own optimisers move single numbers to the device on which their weights truly lie
                self.cross("a copy")
        return put_there(result) if there else result

    def check_indexing(self, tensor, index, value=None):
        there = is_there(tensor)
        for part in tensors_in(index):
            if part.ndim and is_there(part) and not there:
                raise Misplaced("a tensor on the CPU got an index on the device")
            if there and not is_there(part):
                self.cross("an index")
        is_copy = not tensors_in(index) and not isinstance(index, list)
        if isinstance(value, Tensor) and value.ndim and is_there(value) != there and not is_copy:
            raise Misplaced("an indexed assignment got tensors on both devices")
        return there

    def cross(self, what):
        if self.capturing:
            raise Misplaced(f"{what} passes between the host and the device inside a step")

    @contextlib.contextmanager
    def capture(self):
        """What a CUDA graph forbids: reading a value, a shape that depends on values, and copies from the host."""
        self.capturing = True
        try:
            with NoReads():
                yield
        finally:
            self.capturing = False


class NoReads(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if operator is torch.ops.aten.index.Tensor:
            reads = any(index.dtype == torch.bool for index in tensors_in(args[1]))
        if reads:
            raise Misplaced(f"{operator} makes the host wait inside a step")
        return operator(*args, **(kwargs or {}))


@contextlib.contextmanager
def pretend_gpu():
    """Within this, a script's `--device cuda` is DEVICE."""
    choose = devices.choose
    with pytest.MonkeyPatch.context() as patch, PretendGPU() as gpu:
        patch.setattr(devices, "choose", lambda name: DEVICE if name == "cuda" else choose(name))
        yield gpu
