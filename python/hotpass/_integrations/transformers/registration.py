"""Makes `experts_implementation="hotpass"` known to transformers, without importing it."""

from types import ModuleType

from hotpass._support.import_hooks import after_import


def register_experts() -> None:
    after_import("transformers.integrations.moe", _register)


def _register(interface: ModuleType) -> None:
    if table := getattr(interface, "ALL_EXPERTS_FUNCTIONS", None):
        from hotpass._integrations.transformers.forward import run_experts

        table.register("hotpass", run_experts)
