"""Guards the hooks that apply to every module. Dynamo reads them, and would miss a later one."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource

_TABLES = ("forward_pre", "forward", "backward_pre", "backward")


def call_module(original: Callable[..., Any], module: Any, tx: Any, *args: Any) -> Any:
    if not hasattr(tx.output, "hotpass_guards_hooks"):
        tx.output.hotpass_guards_hooks = True
        home = tx.import_source("torch.nn.modules.module")
        for kind in _TABLES:
            table = AttrSource(home, f"_global_{kind}_hooks")
            install_guard(table.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    return original(module, tx, *args)
