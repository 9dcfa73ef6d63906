"""The dtypes that the core computes with, and their names in the IR."""

import functools

import torch

DTYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "f8e4m3",
    torch.float8_e5m2: "f8e5m2",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "f32",
    torch.float64: "f64",
}


@functools.cache
def float8_overflows() -> bool:
    """Whether this torch converts a number beyond e4m3's range to NaN, and does not saturate."""
    large = torch.full((), 1e3, dtype=torch.float32, device="cpu")
    return bool(large.to(torch.float8_e4m3fn).float().isnan())
