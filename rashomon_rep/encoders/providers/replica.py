"""A copy of the user's model on another device.

``Module.to`` moves the original and skips plain tensor attributes. ``copy.deepcopy`` fails on
locks and non-leaf tensors, and its closures still refer to the original.
"""

import operator
from collections import OrderedDict
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from rashomon_rep.encoders.model import move_tensor

# The parameter, buffer, submodule and hook registries.
_MODULE_INTERNALS = vars(nn.Module()).keys()


def replicate_module(module: nn.Module, device: torch.device) -> nn.Module:
    """Copy the submodules, the tensors and objects that refer to them. Other values are shared."""
    with torch.inference_mode(False):
        return _Replicator(device).replicate_value(module)


class _Replicator:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Each entry holds the original too, so that its id is not reused.
        self._memo: dict[int, tuple[object, Any]] = {}

    def replicate_value(self, value: Any) -> Any:
        if id(value) not in self._memo:
            # The provisional entry terminates reference cycles.
            is_module = isinstance(value, nn.Module)
            self._memo[id(value)] = (value, object.__new__(type(value)) if is_module else value)
            self._memo[id(value)] = (value, self._build_replica(value))
        return self._memo[id(value)][1]

    def _build_replica(self, value: Any) -> Any:
        if isinstance(value, nn.Module):
            replica = self._memo[id(value)][1]
            for name, attribute in vars(value).items():
                attribute = self.replicate_value(attribute)
                is_registry = name in _MODULE_INTERNALS and isinstance(attribute, dict)
                vars(replica)[name] = attribute.copy() if is_registry else attribute
            return replica
        if isinstance(value, Tensor):
            moved = move_tensor(value.detach(), self._device)
            return nn.Parameter(moved, False) if isinstance(value, nn.Parameter) else moved
        if isinstance(value, torch.device):
            return self._device
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self.replicate_value(value.__self__))
        if isinstance(value, partial):
            parts = (value.func, value.args, value.keywords)
            function, args, keywords = map(self.replicate_value, parts)
            return partial(function, *args, **keywords)
        if isinstance(value, FunctionType) and value.__closure__:
            closure = self.replicate_value(value.__closure__)
            if closure is not value.__closure__:
                function = FunctionType(value.__code__, value.__globals__, closure=closure)
                function.__defaults__ = self.replicate_value(value.__defaults__)
                function.__kwdefaults__ = value.__kwdefaults__
                vars(function).update(vars(value))
                return function
        elif isinstance(value, CellType) and value != CellType():
            contents = self.replicate_value(value.cell_contents)
            if contents is not value.cell_contents:
                return CellType(contents)
        elif type(value) in (list, tuple, dict, OrderedDict):
            is_mapping = isinstance(value, dict)
            items = list(value.values() if is_mapping else value)
            replicas = list(map(self.replicate_value, items))
            if any(map(operator.is_not, items, replicas)):
                return type(value)(zip(value, replicas, strict=True) if is_mapping else replicas)
        return value
