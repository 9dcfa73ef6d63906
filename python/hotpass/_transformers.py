"""Makes `experts_implementation="hotpass"` known to transformers, without importing it."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_INTERFACE = "transformers.integrations.moe"


def register_experts() -> None:
    if _INTERFACE in sys.modules:
        _register(sys.modules[_INTERFACE])
    else:
        sys.meta_path.insert(0, _AfterImport())


def _register(interface: ModuleType) -> None:
    if table := getattr(interface, "ALL_EXPERTS_FUNCTIONS", None):
        from hotpass._routing import run_experts

        table.register("hotpass", run_experts)


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _INTERFACE else None
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            loader.exec_module = execute_and_register
        return spec
