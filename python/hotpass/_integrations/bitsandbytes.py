"""bitsandbytes' operators for 4-bit weights, in plain torch.

A weight is two codes to a byte, the first in the upper half. Each block of elements has a scale,
and the scales may in turn be bytes that look up a table. All of that becomes one kernel, and the
GEMM becomes ours.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotpass._lowering.substitutes import Substitute

# fmt: off
_NF4 = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
)
# fmt: on
_FP4 = tuple(sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_TABLES = {"nf4": _NF4, "fp4": _FP4}
_SCALES_IN_BLOCK = 256
# With fewer rows, the library's GPU kernel that decodes inside the GEMM may be faster.
_FEWEST_ROWS = 512


def _scaled(values: Tensor, scales: Tensor, block: int) -> Tensor:
    """`values` is flat. Its last block may be short."""
    blocks = (len(values) + block - 1) // block
    return values * scales.reshape(blocks, 1).expand(blocks, block).flatten()[: len(values)]


def dequantize_blockwise(
    A: Tensor, absmax: Tensor, code: Tensor, blocksize: int, dtype: torch.dtype
) -> Tensor:
    return _scaled(code[A.flatten().long()], absmax, blocksize).to(dtype).view(A.shape)


def dequantize_4bit(
    A: Tensor,
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    shape: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    count = math.prod(shape)
    pairs = (A if A.dtype == torch.uint8 else A.view(torch.uint8)).reshape((count + 1) // 2, 1)
    is_first = torch.arange(2, device=A.device) == 0
    codes = torch.where(is_first, pairs >> 4, pairs & 15).flatten()[:count].long()
    table = torch.tensor(_TABLES[quant_type], dtype=torch.float32, device=A.device)
    return _scaled(table[codes], absmax, blocksize).to(dtype).view(shape)


def gemm_4bit(
    A: Tensor,
    B: Tensor,
    shapeB: Sequence[int],
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:
    if absmax_8bit is not None and absmax_code is not None and absmax_offset is not None:
        scales = dequantize_blockwise(
            absmax_8bit, absmax, absmax_code, _SCALES_IN_BLOCK, torch.float32
        )
        absmax = scales + absmax_offset
    weight = dequantize_4bit(B, absmax, blocksize, quant_type, shapeB, A.dtype)
    with torch.autocast(A.device.type, enabled=False):  # the operator keeps the dtype of A
        return torch.nn.functional.linear(A, weight, bias)


def _has_many_rows(A: Tensor, *args: Any, **kwargs: Any) -> bool:
    rows = math.prod(A.shape[:-1])
    hint = rows.node.hint if isinstance(rows, torch.SymInt) else rows
    return not A.is_cuda or hint is None or hint >= _FEWEST_ROWS


SUBSTITUTES = {
    "bitsandbytes::dequantize_blockwise(Tensor A, Tensor absmax, Tensor code, int blocksize, "
    "ScalarType dtype) -> Tensor": Substitute(dequantize_blockwise),
    "bitsandbytes::dequantize_4bit(Tensor A, Tensor absmax, int blocksize, str quant_type, "
    "int[] shape, ScalarType dtype) -> Tensor": Substitute(dequantize_4bit),
    "bitsandbytes::gemm_4bit(Tensor A, Tensor B, int[] shapeB, Tensor absmax, int blocksize, "
    "str quant_type, Tensor? bias=None, Tensor? absmax_8bit=None, Tensor? absmax_code=None, "
    "Tensor? absmax_offset=None) -> Tensor": Substitute(gemm_4bit, _has_many_rows),
}
