"""Tells whether torch's operators are still the ones that torch defined.

Dynamo puts a call such as `F.multi_head_attention_forward` in its graph without looking inside, and
AOTAutograd's decompositions call torch's functions and methods too. So a replaced function can
change the ATen graph and leave the Dynamo graph as it was.
"""

import os
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_FOLDERS = (os.path.dirname(torch.__file__) + os.sep, f"{Path(__file__).parents[1]}{os.sep}")
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_NATIVE_MODULES = ("torch", "builtins", "math", "_operator")
_MODULES = (
    torch.nn.functional,
    torch.functional,
    torch._VF,
    torch.fft,
    torch.linalg,
    torch.special,
)
_TRACED_KEYS = ("Autocast", "Autograd", "CompositeImplicit", "Functionalize")


def is_stock(function: Any) -> bool:
    """Whether this is code of torch's, Python's or ours, in all its layers of decorators."""
    if isinstance(function, (*_NATIVE, type)):
        owner = getattr(function, "__objclass__", function)
        module = owner.__module__ or type(getattr(function, "__self__", None)).__module__
        return module.partition(".")[0] in _NATIVE_MODULES
    if not isinstance(function, types.FunctionType):
        return False
    inner = getattr(function, "__wrapped__", None)
    return function.__code__.co_filename.startswith(_FOLDERS) and (not inner or is_stock(inner))


def describe_operators() -> list[str] | None:
    """The names that stand for another of torch's functions. None if one stands for other code."""
    kernels = (entry.split("/") for entry in torch.library._impls)
    if any(entry[0] == "aten" and entry[-1].startswith(_TRACED_KEYS) for entry in kernels):
        return None
    aliases = []
    for name, value in _operators():
        if not is_stock(value):
            return None
        if value.__name__ != name:
            aliases.append(f"{name}={getattr(value, '__module__', '')}.{value.__qualname__}")
    return aliases


def _operators() -> Iterator[tuple[str, Any]]:
    for module in _MODULES:
        for name, value in vars(module).items():
            if callable(value) and not _is_import(value):
                yield name, value
    # These two also hold much that computes nothing, such as `load`, which libraries do replace.
    natives, methods = vars(type(torch._C._VariableFunctions)), vars(torch._C.TensorBase)
    for name, value in vars(torch).items():
        if name in natives or name in torch.functional.__all__:
            yield from [] if name.startswith("__") else [(name, value)]
    for name, value in vars(torch.Tensor).items():
        if callable(value) and (name in natives or name in methods or _is_reflected(name)):
            yield name, value


def _is_import(value: Any) -> bool:
    """Whether it is a class or a name from `typing`, which a module has imported for itself."""
    is_typing = getattr(value, "__module__", "").startswith("typing")
    return is_typing or isinstance(value, (type, types.GenericAlias))


def _is_reflected(name: str) -> bool:
    return name.startswith("__r") and f"__{name[3:]}" in vars(torch._C.TensorBase)
