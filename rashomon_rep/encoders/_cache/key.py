"""The model key: a hash of the weights, settings and user code that determine a model's output.

To be stable across upgrades, it omits version numbers, this package's identifiers and the structure
of a library's network. The probes cover those. A pickle is unsuitable, because it contains memory
addresses and set order, and refers to functions by name.
"""

import argparse
import enum
import hashlib
import inspect
import json
import os
import pickle
import re
import types
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rashomon_rep.encoders._cache.code import is_library_code, list_read_names, read_source
from rashomon_rep.encoders.model import Model
from rashomon_rep.encoders.preprocessing import Preprocessing

# Increment this when a change to the package alters embeddings in a way that the probes miss.
RECIPE_VERSION = 1

# The repr of these types is complete and stable.
_LITERAL_TYPES = (
    *(str, bytes, int, float, complex, type(None), range, slice, type(...)),
    *(enum.Enum, np.generic, np.dtype, os.PathLike, torch.dtype, torch.qscheme),
)
_CODE_TYPES = (types.FunctionType, types.MethodType, partial, type, types.ModuleType)
_NAMESPACE_TYPES = (types.SimpleNamespace, argparse.Namespace)
_MODULE_INTERNALS = vars(torch.nn.Module()).keys()
_PROVENANCE_KEYS = ("transformers_version", "_name_or_path")
_ADDRESS_PATTERN = re.compile(r" at 0x[0-9a-fA-F]+")


def compute_model_key(model: Model, *job_settings: object) -> str:
    if model.settings_digest is None:
        model.weights_digest = model.weights_digest or hash_weights(model.module)
        settings = (model.modality, model.module, model.preprocessing, model.options)
        model.settings_digest = _hash_value(settings, set(model.module.modules()))
    parts = (RECIPE_VERSION, model.weights_digest, model.settings_digest, job_settings)
    return _hash_value(parts)[:32]


def hash_weights(network: torch.nn.Module) -> str:
    """Hash the state dict's values, regardless of their names and order, which libraries change."""
    return _hash_value(sorted(_hash_value(value) for value in network.state_dict().values()))


def _hash_value(value: object, layers: set[torch.nn.Module] | None = None) -> str:
    hasher = _Hasher(layers or set())
    hasher.add_value(value)
    return hasher.digest.hexdigest()


class _Hasher:
    def __init__(self, layers: set[torch.nn.Module]) -> None:
        self.digest = hashlib.sha256()
        self._layers = layers
        # Each entry references its object, so that the id is not reused.
        self._seen: dict[int, tuple[int, object]] = {}

    def add_value(self, value: object) -> None:
        if isinstance(value, _LITERAL_TYPES):
            self._add_text(repr(value))
        elif isinstance(value, tuple):
            self._add_text(f"tuple {len(value)}")
            for item in value:
                self.add_value(item)
        elif isinstance(value, torch.nn.Module) and value in self._layers:
            self._add_network(value)
        elif id(value) in self._seen:
            self._add_text(f"again {self._seen[id(value)][0]}")
        else:
            self._seen[id(value)] = (len(self._seen), value)
            if isinstance(value, torch.Tensor | np.ndarray):
                self._add_array(value)
            else:
                self.add_value(tuple(_list_parts(value)))

    def _add_network(self, network: torch.nn.Module) -> None:
        """Add the user-defined classes, settings and hooks of the model's layers."""
        layers = [layer for layer in network.modules() if id(layer) not in self._seen]
        self._seen.update({id(layer): (-1, layer) for layer in layers})
        for layer in layers:
            # Skip the keys of these dicts, which come from a process-wide counter.
            for hook in (*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()):
                if _is_user_callable(hook):
                    self.add_value(hook)
            if not is_library_code(type(layer)):
                self.add_value((type(layer), *_list_attributes(layer)))
            elif _is_user_callable(forward := vars(layer).get("forward")):
                self.add_value(forward)

    def _add_array(self, array: torch.Tensor | NDArray[np.generic]) -> None:
        self._add_text(f"array {array.dtype} {tuple(array.shape)}")
        if isinstance(array, torch.Tensor):
            if not array.is_meta:
                dense = array.dequantize() if array.is_quantized else array.detach().to_dense()
                flat = dense.cpu().reshape(-1).contiguous()
                self.digest.update(flat.view(torch.uint8).numpy().data)
        elif array.dtype.hasobject:
            self.add_value(array.tolist())
        else:
            self.digest.update(array.tobytes())

    def _add_text(self, text: str) -> None:
        self.digest.update(text.encode(errors="backslashreplace") + b"\0")


def _list_parts(value: Any) -> Iterator[object]:
    if isinstance(value, Preprocessing):
        # Omit names and unset options, so that renaming or adding one does not change the key.
        yield from (item for item in vars(value).values() if not isinstance(item, bool | None))
    elif isinstance(value, torch.nn.Module):
        # A transform, or a module that is outside the model.
        yield from (type(value), *_list_attributes(value), *value.children())
        yield from (*value.parameters(recurse=False), *value.buffers(recurse=False))
    elif isinstance(value, _CODE_TYPES):
        yield from _list_code_parts(value)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, list):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, re.Pattern):
        yield from (value.pattern, value.flags)
    elif hasattr(value, "backend_tokenizer"):
        # The padding and truncation settings are state from the most recent call.
        state = json.loads(value.backend_tokenizer.to_str()) | {"padding": 0, "truncation": 0}
        yield from (json.dumps(state, sort_keys=True), value.special_tokens_map)
        yield from (value.truncation_side, value.model_max_length, value.model_input_names)
        yield None if is_library_code(type(value)) else type(value)
    elif hasattr(value, "to_json_string"):
        settings = json.loads(value.to_json_string()) | dict.fromkeys(_PROVENANCE_KEYS)
        yield from (type(value), json.dumps(settings, sort_keys=True))
    else:
        yield from (type(value), _get_state(value), getattr(value, "__wrapped__", None))


def _get_state(value: object) -> object:
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError, RuntimeError, pickle.PicklingError:
        return getattr(value, "__dict__", None) or _ADDRESS_PATTERN.sub("", repr(value))
    if isinstance(reduced, str):
        return reduced
    # A container such as a deque returns its items as iterators.
    return (*reduced[1:3], *(list(items) for items in reduced[3:5] if items is not None))


def _list_attributes(module: torch.nn.Module) -> Iterator[tuple[str, object]]:
    """Yield the attributes that may affect the output, other than the state dict."""
    used_names = _find_forward_names(type(module))
    for name, value in sorted(vars(module).items()):
        if name not in _MODULE_INTERNALS and (name in used_names or _is_setting(value)):
            yield name, value
    for name in sorted(module._non_persistent_buffers_set):
        yield name, module._buffers.get(name)


def _find_forward_names(module_type: type[torch.nn.Module]) -> set[str]:
    """Return the names that a user's ``forward`` reads, itself or through the class's methods."""
    names: set[str] = set()
    pending = ["forward"]
    while pending:
        if (name := pending.pop()) not in names:
            names.add(name)
            for base in module_type.__mro__:
                member: Any = vars(base).get(name)
                function = inspect.unwrap(getattr(member, "fget", member))
                if isinstance(function, types.FunctionType) and not is_library_code(function):
                    pending += list_read_names(function.__code__)
    return names


def _is_user_callable(value: object) -> bool:
    if isinstance(value, partial | types.MethodType):
        return _is_user_callable(value.func if isinstance(value, partial) else value.__func__)
    code = value if isinstance(value, types.FunctionType) else type(value)
    return callable(value) and not is_library_code(code)


def _is_setting(value: object) -> bool:
    """Whether an attribute may affect the output, unlike a library's trainer or model card."""
    if isinstance(value, Mapping):
        return all(map(_is_setting, value.values()))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_setting, value))
    return (
        isinstance(value, (*_LITERAL_TYPES, *_NAMESPACE_TYPES, torch.Tensor, np.ndarray))
        or callable(value)
        or hasattr(value, "to_json_string")
        or not is_library_code(type(value))
    )


def _list_code_parts(code: Any) -> Iterator[object]:
    """Yield a library's code by name, and the user's as source with the values that it reads."""
    if isinstance(code, partial):
        yield from (code.func, code.args, code.keywords)
    elif isinstance(code, types.MethodType):
        yield from (code.__func__, code.__self__)
    elif isinstance(code, types.ModuleType):
        yield code.__name__
    elif isinstance(code, type):
        yield code.__qualname__
        if not is_library_code(code):
            yield code.__bases__
            for name, member in sorted(vars(code).items()):
                member = getattr(member, "__func__", getattr(member, "fget", member))
                is_special = name.startswith("__")
                # Python adds special methods of its own, which differ between its versions.
                if name in ("__init__", "__call__") or (not is_special and _is_setting(member)):
                    yield name, member
    else:
        yield code.__qualname__
        names = list_read_names(code.__code__)
        scopes = [_get_closure(code)]
        if not is_library_code(code):
            yield from (read_source(code.__code__), code.__defaults__, code.__kwdefaults__)
            scopes += _list_global_scopes(code, names)
        for scope in scopes:
            yield from (_resolve_lazy_import(scope[name]) for name in names if name in scope)


def _resolve_lazy_import(value: Any) -> object:
    """Return the target of a ``lazy import``, so that its first use does not change the key."""
    if type(value).__name__ != "lazy_import":
        return value
    try:
        return value.resolve()
    except ImportError:  # The code may never use this name.
        return None


def _get_closure(function: types.FunctionType) -> dict[str, object]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    empty_cell = types.CellType()
    return {name: cell.cell_contents for name, cell in cells if cell != empty_cell}


def _list_global_scopes(function: types.FunctionType, names: list[str]) -> list[dict[str, object]]:
    """Return the function's globals, and those of the user's other modules that it names."""
    values = (_resolve_lazy_import(function.__globals__.get(name)) for name in names)
    modules = (value for value in values if isinstance(value, types.ModuleType))
    return [function.__globals__, *(vars(item) for item in modules if not is_library_code(item))]
