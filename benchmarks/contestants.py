"""The contestants of the race: each is a way to compile a model, its update or its whole step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # Only the race's child processes load torch.
    from torch import Tensor
    from torch.nn import Module


def unchanged(target: Any) -> Any:
    return target


@dataclass(frozen=True)
class Contestant:
    label: str  # its name in docs/performance.md
    model: Callable[[Module], Any] = unchanged
    update: Callable[[Any], Any] = unchanged  # for clipping and AdamW
    step: Callable[[Any], Any] = unchanged  # for forward, backward and the update together
    float8: bool = False  # its gradients are not held to eager's precision


def whole(**settings: Any) -> Callable[[Any], Any]:
    def prepare(target: Any) -> Any:
        import torch

        return torch.compile(target, **settings)

    return prepare


def with_marked_lengths(**settings: Any) -> Callable[[Module], Any]:
    """Tells Dynamo at once that the length varies, which spares it a compile for the first one."""

    def prepare(model: Module) -> Any:
        import torch

        compiled = torch.compile(model, **settings)

        def forward(**inputs: Tensor) -> Any:
            for value in inputs.values():
                torch._dynamo.maybe_mark_dynamic(value, 1)
            return compiled(**inputs)

        return forward

    return prepare


def by_block(**settings: Any) -> Callable[[Module], Any]:
    def prepare(model: Module) -> Any:
        import torch

        stacks = [m for m in model.modules() if isinstance(m, torch.nn.ModuleList)]
        for block in max(stacks, key=len):
            block.compile(**settings)
        return model

    return prepare


def with_hotpass(**settings: Any) -> Callable[[Any], Any]:
    def prepare(target: Any) -> Any:
        import hotpass

        return hotpass.compile(target, **settings)

    return prepare


def with_torchao_float8(model: Module) -> Any:
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model, module_filter_fn=lambda _, name: "lm_head" not in name)
    return by_block()(model)


def with_liger(model: Any) -> Any:
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    is_adapted = hasattr(model, "peft_config")
    _apply_liger_kernel_to_instance(model=model.get_base_model() if is_adapted else model)
    return model


def with_fla(model: Module) -> Module:
    import fla  # noqa: F401  (transformers uses its kernels whenever it is installed)

    return model


CONTESTANTS = {
    "eager": Contestant("Eager"),
    "eager-with-fla": Contestant("Eager with flash-linear-attention", with_fla),
    "inductor": Contestant("Inductor", whole()),
    "inductor-graphs": Contestant("Inductor, CUDA graphs", whole(mode="reduce-overhead")),
    "inductor-graphs-marked": Contestant(
        "Inductor, CUDA graphs, dynamic lengths", with_marked_lengths(mode="reduce-overhead")
    ),
    "inductor-autotune": Contestant("Inductor, max-autotune", whole(mode="max-autotune")),
    "inductor-blocks": Contestant("Inductor, per layer", by_block()),
    "inductor-blocks-step": Contestant(
        "Inductor, per layer, compiled optimizer", by_block(), update=whole()
    ),
    "inductor-step": Contestant("Inductor, compiled optimizer", whole(), update=whole()),
    "inductor-graphs-step": Contestant(
        "Inductor, CUDA graphs, compiled optimizer", whole(mode="reduce-overhead"), update=whole()
    ),
    "inductor-marked-step": Contestant(
        "Inductor, dynamic lengths, compiled optimizer", with_marked_lengths(), update=whole()
    ),
    "inductor-graphs-marked-step": Contestant(
        "Inductor, CUDA graphs, dynamic lengths, compiled optimizer",
        with_marked_lengths(mode="reduce-overhead"),
        update=whole(),
    ),
    "inductor-float8": Contestant(
        "Inductor, per layer, torchao FP8", with_torchao_float8, float8=True
    ),
    "liger": Contestant("Liger", with_liger),
    # Dynamo and AOTAutograd with no compiler behind them.
    "frontend": Contestant("aot_eager", whole(backend="aot_eager")),
    "frontend-blocks": Contestant("aot_eager, per layer", by_block(backend="aot_eager")),
    "hotpass": Contestant("Hotpass", with_hotpass()),
    "hotpass-backend": Contestant("Hotpass, as a backend", whole(backend="hotpass")),
    "hotpass-step": Contestant("Hotpass, whole step", step=with_hotpass()),
    "hotpass-float8": Contestant("Hotpass, FP8", with_hotpass(float8=True), float8=True),
}
