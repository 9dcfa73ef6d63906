"""Teaches training libraries about `hotpass.shard`, as each of them is imported.

They have no hook for a new kind of data parallelism, so a few of their methods are wrapped. A
wrapper changes nothing for a model that is not sharded.
"""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from hotpass._distributed import experts
from hotpass._integrations import accelerate
from hotpass._integrations.transformers import sharding as transformers
from hotpass._support.import_hooks import after_import

Extension = Callable[..., Any]  # takes the original method, then its arguments

_EXTENSIONS: Mapping[tuple[str, str], Mapping[str, Extension]] = {
    ("accelerate.accelerator", "Accelerator"): {
        "prepare_model": accelerate.prepare_model,
        "prepare_optimizer": accelerate.prepare_optimizer,
        "get_state_dict": accelerate.get_state_dict,
        "save_state": accelerate.save_state,
        "load_state": accelerate.load_state,
    },
    ("transformers.trainer", "Trainer"): {
        "save_model": transformers.save_model,
        "_save_optimizer_and_scheduler": transformers.save_optimizer,
        "_load_optimizer_and_scheduler": transformers.load_optimizer,
    },
    ("transformers.modeling_utils", "PreTrainedModel"): {
        "save_pretrained": transformers.save_pretrained,
    },
    ("transformers.generation.utils", "GenerationMixin"): {
        "generate": transformers.generate,
        "_prepare_encoder_decoder_kwargs_for_generation": transformers.run_encoder,
    },
}


@functools.cache
def install() -> None:
    experts.kinds.append(transformers.describe_experts)
    for (module, name), extensions in _EXTENSIONS.items():
        after_import(module, functools.partial(_extend, name, extensions))


def _extend(name: str, extensions: Mapping[str, Extension], module: ModuleType) -> None:
    owner = getattr(module, name)
    for method, extension in extensions.items():
        if hasattr(owner, method):
            setattr(owner, method, _wrapped(getattr(owner, method), extension))


def _wrapped(original: Callable[..., Any], extension: Extension) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return extension(original, *args, **kwargs)

    return method
