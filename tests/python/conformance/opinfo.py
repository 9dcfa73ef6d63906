"""PyTorch's own database of operators and sample inputs, compiled and compared with eager.

A check is named "entry/variant". It compiles a few samples as one graph, which is cheaper than one
graph for each, and takes them apart only if that fails.
"""

import functools
import math
import random
import traceback
import warnings
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_utils import noncontiguous_like
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from conformance.compare import assert_matches, calls_left_to_torch, observe
from hotpass._runtime import draws

ENTRIES = {entry.full_name: entry for entry in database.op_db}
VARIANTS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "int64": torch.int64,
    "dynamic": torch.float32,  # with every size a symbol
    "extreme": torch.float32,  # with NaNs, infinities and the like
}
_EXTREMES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -3.0, 1e-30, 100.0, -1e30]
# Eager's vector loop and its scalar tail give different gradients at NaN or at -0.0.
_NO_EXTREME_GRADIENT = {
    "logit",
    *(f"nn.functional.{name}" for name in ("celu", "elu", "hardtanh", "relu6", "selu")),
}
_ELEMENTWISE = (database.UnaryUfuncInfo, database.BinaryUfuncInfo, database.ReductionOpInfo)


def names(device):
    return [
        f"{name}/{variant}"
        for variant, dtype in VARIANTS.items()
        for name, entry in ENTRIES.items()
        if entry.supports_dtype(dtype, device)
        and (variant != "extreme" or isinstance(entry, _ELEMENTWISE))
    ]


def check(name, device, samples, seed=0):
    """Counts the samples that pass and that `aot_eager` also fails, and describes the others."""
    entry_name, variant = name.split("/")
    entry = ENTRIES[entry_name]
    result = {"passed": 0, "excused": 0, "failures": []}
    with (
        warnings.catch_warnings(),
        calls_left_to_torch() as calls,
        mock.patch.object(database, "wrapper_set_seed", _call),  # which Dynamo cannot trace
    ):
        warnings.simplefilter("ignore")
        chosen = _choose(entry, variant, device, samples, random.Random(f"{name}{seed}"))
        attempt = functools.partial(_attempt, entry, dynamic=variant == "dynamic")
        if len(chosen) > 1 and attempt(chosen, "hotpass") is None:
            result["passed"], chosen = len(chosen), []
        for sample in chosen:
            if (problem := attempt([sample], "hotpass")) is None:
                result["passed"] += 1
            elif attempt([sample], "aot_eager") is not None:
                result["excused"] += 1
            else:
                result["failures"].append(f"{_describe(sample)}\n{problem}")
    return {**result, "calls": sorted(calls)}


def _call(function, *args, **kwargs):
    return function(*args, **kwargs)


def _applying(entry):
    operator = entry.get_op()
    return lambda *samples: [operator(*args, **kwargs) for args, kwargs in samples]


def _permuted(tensor):
    """Channels last, which for a matrix is column-major."""
    axis = 1 if tensor.dim() > 2 else 0
    return tensor.movedim(axis, -1).contiguous().movedim(-1, axis) if tensor.dim() else tensor


def _with_extremes(tensor):
    if not tensor.is_floating_point():
        return tensor
    values = torch.tensor(_EXTREMES)[torch.randint(len(_EXTREMES), tensor.shape)]
    return values.to(tensor.device, tensor.dtype).requires_grad_(tensor.requires_grad)


def _laid_out(layout, tensor):
    return layout(tensor.detach()).requires_grad_(tensor.requires_grad)


def _choose(entry, variant, device, count, generator):
    """Samples that eager accepts: as they come, with gaps, and with their axes out of order."""
    dtype = VARIANTS[variant]
    differentiable = entry.supports_autograd and dtype in entry.supported_backward_dtypes(device)
    differentiable &= variant != "extreme" or entry.name not in _NO_EXTREME_GRADIENT
    torch.manual_seed(0)
    samples = list(entry.sample_inputs(device, dtype, differentiable and dtype.is_floating_point))
    generator.shuffle(samples)
    if variant == "extreme":
        samples.sort(key=lambda sample: sample.input.numel() < 2 * len(_EXTREMES))
    layouts = [torch.Tensor.detach, noncontiguous_like, _permuted]
    if entry.name == "nn.functional.avg_pool2d" and device != "cpu":
        layouts.pop()  # eager's channels-last gradient ignores the padding
    if entry.name.endswith("_scaled_dot_product_flash_attention_for_cpu"):
        del layouts[1:]  # eager reads outside a tensor whose last stride is not 1
    generator.shuffle(layouts)
    chosen = []
    for k, sample in enumerate((samples * len(layouts))[:count]):
        # A sample that comes round again gets another layout.
        layout = layouts[(k % len(samples) + k // len(samples)) % len(layouts)]
        arguments = ((sample.input, *sample.args), sample.kwargs)
        if variant == "extreme":
            arguments = tree_map_only(torch.Tensor, _with_extremes, arguments)
        try:
            if "as_strided" not in entry.name:  # whose samples describe their memory
                arguments = tree_map_only(
                    torch.Tensor, functools.partial(_laid_out, layout), arguments
                )
            observe(_applying(entry), [arguments])
        except Exception:
            continue
        chosen.append(arguments)
    return chosen


def _attempt(entry, samples, backend, dynamic):
    """What goes wrong when `samples` are compiled, if anything."""
    function = _applying(entry)
    torch._dynamo.reset()
    try:
        want = observe(function, samples)
        compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
        got = observe(compiled, samples)
        exact = functools.cache(lambda: observe(function, samples, exact=True))
        assert_matches(got, want, exact if _is_determined(entry, samples) else None)
    except Exception as error:
        return "".join(traceback.format_exception_only(error))[:1000]
    return None


class _Draws(TorchDispatchMode):
    """Notices what Hotpass draws from a stream of its own."""

    drawn = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.drawn |= draws.has_rule(operator)
        self.drawn |= "attention" in operator.__name__ and any(
            isinstance(arg, float) and arg > 0 for arg in args
        )
        return operator(*args, **(kwargs or {}))


def _is_determined(entry, samples):
    if "empty" in entry.name or entry.name.startswith("resize"):
        return False
    with _Draws() as watcher:
        observe(_applying(entry), samples)
    return not watcher.drawn


def _describe(sample):
    def brief(tensor):
        return f"{tensor.dtype}{list(tensor.shape)}{tensor.stride()}".removeprefix("torch.")

    return str(tree_map_only(torch.Tensor, brief, sample))
