"""A device that exists only as a tag on CPU memory, and that notes what a real one would refuse.

It calls itself MPS, the strictest of the real ones. It cannot see Triton, cuDNN, NCCL or autocast.
"""

import sys

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import SUPPORTED_NODES, tree_leaves

DEVICE, CPU = torch.device("mps", 0), torch.device("cpu")
READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "nonzero", "equal"}
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
ANSWERS = {"device": DEVICE, "is_cpu": False, "is_mps": True}
SAME_ON_ANY_DEVICE = {"shape", "ndim", "dtype", "requires_grad", "size", "dim", "numel", "__len__"}
SAME_ON_ANY_DEVICE |= {"__hash__", "is_floating_point", "_set_grad_enabled", "_parse_to"}
RealGenerator = torch.Generator


def memory(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        return tensor.untyped_storage()


def is_tagged(tensor):
    return getattr(memory(tensor), "on_device", False)


def tensors_in(*values):
    """``tree_leaves`` alone is too slow for each call into torch."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(*value)
        elif type(value) in SUPPORTED_NODES:  # such as a dict or a TensorDict
            found += tensors_in(*tree_leaves(value))
    return found


def names_device(value):
    if isinstance(value, Tensor):
        return is_tagged(value)
    return torch.device(value).type == "mps"


class Generator(RealGenerator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_device = names_device(device)
        return generator

    def __init__(self, device="cpu"):
        pass

    @property
    def device(self):
        return DEVICE if self.on_device else CPU


class PretendDevice(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.faults, self.reads = [], []

    def note(self, notes, what):
        frame = sys._getframe()
        while frame and "ppo_lightning/" not in frame.f_code.co_filename:
            frame = frame.f_back
        notes.append(f"{what} at {frame.f_code.co_filename}:{frame.f_lineno}" if frame else what)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
            if name in ANSWERS and is_tagged(args[0]):
                return ANSWERS[name]
        if name in SAME_ON_ANY_DEVICE:
            return function(*args, **kwargs)
        if name in ("to", "cpu"):
            return self.move(args[0], [CPU] if name == "cpu" else list(args[1:]), kwargs)

        inputs = tensors_in(*args, *kwargs.values())
        on_device = any(map(is_tagged, inputs))
        if on_device:
            self.check(name, args, inputs)
        if name in ("copy_", "__set__"):
            on_device = False
        placed = kwargs.get("device") is not None
        if placed:
            on_device, kwargs["device"] = names_device(kwargs["device"]), CPU
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "on_device", False) != on_device:
            self.note(self.faults, f"{name} with the other device's generator")

        result = function(*args, **kwargs)
        if placed and inputs and result is inputs[0] and is_tagged(result) != on_device:
            result = result.clone()
        for tensor in tensors_in(result) if on_device else ():
            self.place(tensor, name)
        return result

    def check(self, name, args, inputs):
        indexing = name in ("__getitem__", "__setitem__")
        indices = tensors_in(args[1]) if indexing else []
        fills = name == "__setitem__" and not tensors_in(
            args[2]
        )  # which torch does without reading
        if name in READS or (not fills and any(index.dtype == torch.bool for index in indices)):
            self.note(self.reads, name)
        if name in ("numpy", "__array__"):
            self.note(self.faults, "numpy of a tensor on the device")
        if indexing and is_tagged(args[0]):  # indices may stay on the CPU
            inputs = [args[0], *tensors_in(args[2:])]
        may_mix = name in MAY_MIX or len(inputs) == 1
        if not may_mix and any(each.ndim and not is_tagged(each) for each in inputs):
            self.note(self.faults, f"{name} mixes devices")

    def move(self, tensor, args, kwargs):
        targets = [each for each in args if isinstance(each, str | torch.device | Tensor)]
        target = targets[0] if targets else kwargs.pop("device", None)
        dtypes = [each for each in args if isinstance(each, torch.dtype)]
        dtype = (
            dtypes[0] if dtypes else kwargs.get("dtype") or getattr(target, "dtype", tensor.dtype)
        )
        on_device = is_tagged(tensor) if target is None else names_device(target)
        if is_tagged(tensor) and not on_device:
            self.note(self.reads, "a copy to the CPU")
        moved = tensor.to(dtype, copy=kwargs.get("copy", False) or on_device != is_tagged(tensor))
        if on_device:
            self.place(moved, "to")
        return moved

    def place(self, tensor, name):
        memory(tensor).on_device = True
        if tensor.dtype == torch.float64:
            self.note(self.faults, f"{name} makes float64 on the device")
