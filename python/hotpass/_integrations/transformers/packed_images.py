"""Traces a vision tower's attention over each image as one attention over all of them.

Without flash attention, transformers splits the patches of a batch by image, attends in a Python
loop, and joins the results. That breaks the graph in each layer, and compiles again for each number
of images. Some twenty models share those statements to the letter. Where a `forward` has them, a
copy of it is traced that attends once, under a mask between the images, which our kernel skips.
"""

import ast
import copy
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import TensorVariable, UserFunctionVariable

from hotpass._compat.nodes import example
from hotpass._integrations import stock
from hotpass._ops.varlen_attention import sequence_numbers

_LOOP = "7648aa6cd371fb06"  # of those statements, from `stock.fingerprint_of_syntax`
_LOOP_NAMES = {"lengths", "splits", "attn_outputs"}
_SDPA = "transformers.integrations.sdpa_attention"

# Dropout is left to the loop, which draws the numbers that a recomputation in eager would.
_PACKED = """
if (
    attention_interface is hotpass_sdpa
    and "position_bias" not in kwargs
    and query_states.size(3) % 8 == 0
    and not (self.training and self.attention_dropout)
):
    attn_output, _ = attention_interface(
        self, query_states, key_states, value_states,
        attention_mask=hotpass_mask(cu_seqlens, query_states.size(2)),
        scaling=self.scaling, is_causal=False, **kwargs,
    )
"""


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    code, given = function.get_code(), [*function.self_args(), *args]
    if code.co_name == "forward" and "attn_outputs" in code.co_varnames:
        sdpa: Any = getattr(sys.modules.get(_SDPA), "sdpa_attention_forward", None)
        tensors = (x for x in (*given, *kwargs.values()) if isinstance(x, TensorVariable))
        if (
            stock.belongs_to(sdpa, "transformers")
            and isinstance(function, UserFunctionVariable)
            and (packed := _packed(function.fn, code)) is not None
            and any(_has_kernel(example(x.as_proxy().node)) for x in tensors)
        ):
            helpers = {"hotpass_sdpa": sdpa, "hotpass_mask": _between_images}
            kwargs = kwargs | {name: UserFunctionVariable(f) for name, f in helpers.items()}
            return UserFunctionVariable(packed).call_function(tx, given, kwargs)
    return original(function, tx, args, kwargs)


def _between_images(starts: Tensor, patches: int) -> Tensor:
    torch._assert_async(starts[-1] - starts[0] == patches, "cu_seqlens does not cover the patches")
    numbers = sequence_numbers(starts - starts[0], patches)
    return numbers[:, None] == numbers


def _has_kernel(states: Tensor) -> bool:
    """Torch's kernels would compute all the scores between different images."""
    kind = states.device.type
    if kind not in ("cpu", "cuda") or not states.is_floating_point():
        return False
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else states.dtype
    if states.is_cpu:
        return dtype == torch.float32
    return dtype.itemsize == 2 and torch.cuda.get_device_capability(states.device) >= (8, 0)


@functools.cache
def _packed(forward: types.FunctionType, code: types.CodeType) -> types.FunctionType | None:
    definition = copy.deepcopy(stock.definition_of(code))
    if definition is None or code.co_freevars or code.co_kwonlyargcount:
        return None
    branches = (statement for statement in definition.body if isinstance(statement, ast.If))
    branch = next((b for b in branches if stock.fingerprint_of_syntax(b.orelse) == _LOOP), None)
    if branch is None:
        return None
    loop, branch.orelse = branch.orelse, []
    if any(getattr(node, "id", None) in _LOOP_NAMES for node in ast.walk(definition)):
        return None
    choice: Any = ast.parse(_PACKED).body[0]
    for node in ast.walk(choice):
        ast.copy_location(node, loop[0])
    choice.orelse, branch.orelse = loop, [choice]
    for name in ("hotpass_sdpa", "hotpass_mask"):
        definition.args.kwonlyargs.append(ast.copy_location(ast.arg(name), definition))
        definition.args.kw_defaults.append(None)
    module = compile(ast.Module([definition], []), code.co_filename, "exec", dont_inherit=True)
    packed = next(c for c in module.co_consts if getattr(c, "co_name", None) == code.co_name)
    return types.FunctionType(packed, forward.__globals__, None, forward.__defaults__)
