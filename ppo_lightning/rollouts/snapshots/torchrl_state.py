"""TorchRL's environments and transforms: modules whose ``state_dict`` lacks most of their state."""

import weakref
from typing import Any

from torch import nn
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase, Transform

_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"_modules", "_buffers", "_parameters"}
#: How it was made, and what it has worked out from its specs. The new one has its own.
_NO_STATE = {
    *("create_env_fn", "create_env_kwargs", "_constructor_kwargs", "meta_data", "is_closed"),
    *("_cache", "_parent", "_container", "_env_tensordict", "_dummy_env_str"),
    *("_input_spec", "_output_spec", *_OF_EVERY_MODULE),
}


def is_module(value: Any) -> bool:
    if type(value) is nn.ModuleList:  # in which Compose keeps them
        return any(isinstance(each, Transform) for each in value)
    return isinstance(value, EnvBase | Transform)


def read(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _NO_STATE and not isinstance(value, TensorSpec | weakref.ref)
    }


def write(module: nn.Module, saved: dict[str, Any]) -> None:
    for name in read(module).keys() - saved.keys():
        del vars(module)[name]
    vars(module).update({name: saved[name] for name in saved.keys() - _NO_STATE})
