"""Traces `with torch.device(...)`, by giving the device to each factory function inside the block.

The graph has no trace of the block itself. At a graph break Dynamo leaves it and enters the real
one, as it does for `torch.no_grad`.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.variables import ConstantVariable
from torch._dynamo.variables.ctx_manager import ContextWrappingVariable
from torch.utils._device import DeviceContext, _device_constructors

from hotpass._capture.tracer.breaks import break_graph


def entered(tx: Any) -> list[torch.device]:
    """The devices of the blocks around the code that is being traced, the innermost last."""
    devices: list[torch.device] = vars(tx.output).setdefault("hotpass_devices", [])
    return devices


class _DeviceBlock(ContextWrappingVariable):
    def enter(self, tx: Any) -> Any:
        entered(tx).append(torch.device(*self.target_values))
        return ConstantVariable.create(entered(tx)[-1])

    def exit(self, tx: Any, *_: Any) -> Any:
        entered(tx).pop()
        return ConstantVariable.create(None)

    def module_name(self) -> str:
        return "torch"

    def fn_name(self) -> str:
        return "device"


def begin_with(tx: Any, _: Any) -> None:
    """Is told of each `with` statement, whose context manager is on top of the stack."""
    manager = tx.stack[-1].realize()
    if isinstance(manager, ConstantVariable) and isinstance(manager.value, torch.device):
        tx.stack[-1] = _DeviceBlock(target_values=(str(manager.value),))


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if not entered(tx) or not _reaches_the_block(tx):
        return original(function, tx, args, kwargs)
    device = entered(tx)[-1]
    if function.value is torch.get_default_device:
        with device:
            return ConstantVariable.create(torch.get_default_device())
    if "device" not in kwargs or kwargs["device"].is_constant_none():
        if function.value in _device_constructors():
            kwargs = {**kwargs, "device": ConstantVariable.create(device)}
        elif _may_call_factories(function.value):
            break_graph("An untraced function under torch.device", "It may create tensors.")
    return original(function, tx, args, kwargs)


def call_method(tensor: Any, tx: Any, name: str, *_: Any) -> None:
    """Is told of each call of a tensor's method."""
    if name == "register_hook" and entered(tx):
        break_graph("A hook registered under torch.device", "It runs outside the block.")


def trace_backward(original: Callable[..., Any], function: Any, tx: Any, *args: Any) -> Any:
    """A custom function's backward is traced where it is applied, but runs after the block."""
    outer, tx.output.hotpass_devices = entered(tx), []
    try:
        return original(function, tx, *args)
    finally:
        tx.output.hotpass_devices = outer


def _reaches_the_block(tx: Any) -> bool:
    """Any other function mode sees a call first, and passes it on without itself on the stack."""
    modes = tx.symbolic_torch_function_state
    return modes.torch_function_mode_enabled and all(
        mode.value is None or isinstance(mode.value, DeviceContext) for mode in modes.mode_stack
    )


def _may_call_factories(function: object) -> bool:
    """Of a function that joins the graph whole, so that the calls in it are not seen here."""
    return isinstance(function, types.FunctionType) and (
        str(function.__module__).partition(".")[0] != "torch"
        or "device" in (function.__kwdefaults__ or ())
    )
