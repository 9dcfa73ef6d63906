"""Traces `y.requires_grad_()` on an intermediate, and the hooks that do only that.

Libraries put such a hook on frozen embeddings, so that checkpointed adapters get a gradient. Some
add one more each time that checkpointing is turned on.
"""

import dis
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch._dynamo.source import AttrSource, DictGetItemSource, GlobalSource
from torch._dynamo.variables import (
    ConstantVariable,
    TensorVariable,
    TupleVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.nn.modules import module as module_globals

from hotpass._capture.tracer.breaks import break_graph
from hotpass._capture.tracer.guards import guard_that, rule_out_reuse
from hotpass._compat.nodes import example, has_second_name


def call_method(
    original: Callable[..., Any], tensor: Any, tx: Any, name: str, args: Any, kwargs: Any
) -> Any:
    if name != "requires_grad_" or not _becomes_leaf(tensor, tx, [*args, *kwargs.values()]):
        return original(tensor, tx, name, args, kwargs)
    node = tensor.as_proxy().node
    is_input = any(example(x) is example(node) for x in node.graph.find_nodes(op="placeholder"))
    if is_input or has_second_name(node) or hasattr(tx.speculation_log, "hotpass_leaf_escapes"):
        break_graph("A call of requires_grad_", "Other code can see the tensor.")
    anchor = _anchor(tensor.device)
    source = GlobalSource(tx.output.install_global_by_id("__hotpass_anchor", anchor))
    operands = (tensor.as_proxy(), VariableTracker.build(tx, anchor, source).as_proxy())
    attached = wrap_fx_proxy(tx, tx.output.create_proxy("call_function", attach, operands, {}))
    tensor.proxy, tensor.requires_grad = attached.as_proxy(), True
    return tensor


def _becomes_leaf(tensor: Any, tx: Any, arguments: list[Any]) -> bool:
    if type(tensor) is not TensorVariable or tensor.source or not tx.output.is_root_tracer():
        return False
    value = example(tensor.as_proxy().node)
    return (
        all(x.is_python_constant() and x.as_python_constant() is True for x in arguments)
        and tensor.class_type is Tensor
        and value.is_floating_point()
        and not value.requires_grad
        and not torch._C._are_functorch_transforms_active()
        and not torch.is_inference_mode_enabled()
    )


@functools.cache
def _anchor(device: torch.device) -> Tensor:
    """An input that needs a gradient and never gets one. It puts what follows it on the tape."""
    with torch.inference_mode(False):
        return torch.empty((), device=device, requires_grad=True)


def attach(value: Tensor, anchor: Tensor) -> Tensor:
    with torch.enable_grad():
        attached: Tensor = _Attach.apply(value, anchor)  # type: ignore[no-untyped-call]
    return attached


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, anchor: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        return None, None


def check_escapes(output: Any, graph: torch.fx.GraphModule, *_: Any) -> None:
    """Is told of each finished graph. Outside it, someone could ask a leaf for its `grad`.

    And if only anchors need a gradient there is no backward, so no output may need one.
    """
    leaves = graph.graph.find_nodes(op="call_function", target=attach)
    if not leaves:
        return
    anchors = {leaf.args[1] for leaf in leaves}
    inputs = (example(n) for n in graph.graph.find_nodes(op="placeholder") if n not in anchors)
    has_backward = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    results = map(example, graph.graph.output_node().all_input_nodes)
    trained = [x for x in results if isinstance(x, Tensor) and x.requires_grad]
    if any(not has_backward or x is example(leaf) for x in trained for leaf in leaves):
        output.root_tx.speculation_log.hotpass_leaf_escapes = True
        raise UnspecializeRestartAnalysis(restart_reason="a new leaf is an output of the graph")


def call_module(original: Callable[..., Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Runs each series of such hooks once, under a guard that does not count them."""
    keys = _hook_keys(module.value) if module.source is not None else ()
    if None not in keys:
        return original(module, tx, args, kwargs)
    name = module.source.name
    description = f"{name} has the same hooks, apart from those that only call requires_grad_"
    guard_that(lambda value: _hook_keys(value) == keys, [name], description)
    rule_out_reuse(tx.output)
    table = AttrSource(module.source, "_forward_hooks")
    hooks = [
        ConstantVariable.create(None)
        if key is None
        else VariableTracker.build(
            tx, module.value._forward_hooks[key], DictGetItemSource(table, key)
        )
        for key in keys
    ]
    call = UserFunctionVariable(_call_with_hooks)  # type: ignore[arg-type]
    return call.call_function(tx, [module, TupleVariable(hooks), *args], kwargs)


def _call_with_hooks(module: nn.Module, hooks: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = module.forward(*args, **kwargs)
    for hook in hooks:
        result = output.requires_grad_(True) if hook is None else hook(module, args, output)
        output = output if result is None else result
    return output


def _hook_keys(module: Any) -> tuple[int | None, ...]:
    """Those of its forward hooks, with one None for each series of such hooks.

    Empty, unless calling the module runs `forward`, those hooks, and nothing else.
    """
    hooks = getattr(module, "_forward_hooks", None)
    if not (
        hooks
        and type(module).__call__ is nn.Module.__call__
        and type(module)._call_impl is nn.Module._call_impl
        and _is_traced_as_plain(module._compiled_call_impl)
        and not (module._forward_pre_hooks or module._forward_hooks_with_kwargs)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not module_globals._has_any_global_hook()
    ):
        return ()
    keys = (
        None if type(hook) is types.FunctionType and _makes_leaf(hook.__code__) else key
        for key, hook in hooks.items()
    )
    return tuple(key for key, _ in itertools.groupby(keys))


def _is_traced_as_plain(call: Any) -> bool:
    return call is None or hasattr(call, "hotpass_is_traced_as_plain")


def _instructions(code: types.CodeType) -> list[tuple[str, object]]:
    """With local variables by their positions."""
    return [
        (i.opname, i.arg if i.opcode in dis.haslocal else i.argval)
        for i in dis.get_instructions(code)
    ]


@functools.lru_cache(maxsize=256)
def _makes_leaf(code: types.CodeType) -> bool:
    def explicit(module: object, args: object, output: Tensor) -> None:
        output.requires_grad_(True)

    def implicit(module: object, args: object, output: Tensor) -> None:
        output.requires_grad_()

    forms = (
        explicit,
        implicit,
        lambda module, args, output: output.requires_grad_(True),
        lambda module, args, output: output.requires_grad_(),
    )
    return code.co_argcount == 3 and any(
        _instructions(code) == _instructions(form.__code__) for form in forms
    )
