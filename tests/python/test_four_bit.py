"""Weights of 4 bits, as in QLoRA: one kernel decodes each, and nothing decoded is saved."""

import importlib.util
import json

import pytest
import torch

import hotpass
from hotpass._integrations import bitsandbytes as substitutes

BLOCK = 64


def decode(packed, scales, table, shape, dtype, block=BLOCK):
    first, second = table[(packed >> 4).long()], table[(packed & 15).long()]
    values = torch.stack([first, second], -1).flatten()[: shape[0] * shape[1]]
    return (values * scales.repeat_interleave(block)[: len(values)]).to(dtype).view(shape)


def saved_bytes(function):
    (graph,) = json.loads(hotpass.explain(function).to_json())["graphs"]
    return max(graph["memory"]["timeline"]["saved"])


def kinds(function):
    (graph,) = json.loads(hotpass.explain(function).to_json())["graphs"]
    return [action["kind"] for action in graph["actions"] if action["kind"] != "check"]


def packed_weight(shape, device):
    count = shape[0] * shape[1]
    packed = torch.randint(256, ((count + 1) // 2,), dtype=torch.uint8, device=device)
    return packed, torch.rand(-(-count // BLOCK), device=device) / 10


def linear_with(forward, weight):
    """As the libraries write it: backward decodes the weight again."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient @ weight()

    return lambda x: Linear.apply(x)


def assert_same_step(compiled, eager, x):
    actual, expected = (
        (y := f(x), *torch.autograd.grad(y, x, torch.ones_like(y))) for f in (compiled, eager)
    )
    torch.testing.assert_close(actual, expected, rtol=1.6e-2, atol=1e-2)


def test_weight_that_is_decoded_in_torch(device):
    shape, table = (96, 128), torch.randn(16, device=device)
    packed, scales = packed_weight(shape, device)

    def weight():
        return decode(packed, scales, table, shape, torch.bfloat16)

    eager = linear_with(lambda x: x @ weight().T, weight)
    compiled = hotpass.compile(eager, dynamic=False)
    x = torch.randn(8, 128, dtype=torch.bfloat16, device=device, requires_grad=True)
    assert_same_step(compiled, eager, x)
    assert kinds(compiled) == ["kernel", "product"] * 2
    assert saved_bytes(compiled) == 0


@pytest.fixture(scope="module")
def operators():
    """bitsandbytes' own operators if it is installed, and else others with their schemas."""
    if importlib.util.find_spec("bitsandbytes"):
        importlib.import_module("bitsandbytes")
        yield torch.ops.bitsandbytes
        return

    def dequantize_blockwise(codes, scales, table, block, dtype):
        return (table[codes.long()] * scales.repeat_interleave(block)[: len(codes)]).to(dtype)

    def dequantize_4bit(packed, scales, block, kind, shape, dtype):
        table = torch.tensor(substitutes._TABLES[kind], device=packed.device)
        return decode(packed.view(torch.uint8).flatten(), scales, table, shape, dtype, block)

    def gemm_4bit(x, packed, shape, scales, block, kind, bias=None, *nested):
        if nested:
            scales = (
                dequantize_blockwise(nested[0], scales, nested[1], 256, torch.float) + nested[2]
            )
        weight = dequantize_4bit(packed, scales, block, kind, shape, x.dtype)
        return torch.nn.functional.linear(x, weight, bias)

    kernels = dequantize_blockwise, dequantize_4bit, gemm_4bit
    with torch.library._scoped_library("bitsandbytes", "FRAGMENT") as library:
        for schema, kernel in zip(substitutes.SUBSTITUTES, kernels, strict=True):
            name = library.define(schema.removeprefix("bitsandbytes::"))
            library.impl(name, kernel, "CompositeExplicitAutograd")
            torch.library.register_fake(f"bitsandbytes::{name}", kernel, lib=library)
        yield torch.ops.bitsandbytes


@pytest.mark.parametrize(("kind", "shape"), [("nf4", (192, 128)), ("fp4", (137, 151))], ids=str)
def test_operators_of_bitsandbytes(device, operators, kind, shape):
    packed, scales = packed_weight(shape, device)
    codes = torch.randint(256, scales.shape, dtype=torch.uint8, device=device)
    coarse, table = scales[::256].clone(), torch.randn(256, device=device)
    offset = torch.tensor(0.01, device=device)

    def forward(x):
        return operators.gemm_4bit.default(
            x, packed.view(-1, 1), shape, coarse, BLOCK, kind, None, codes, table, offset
        )

    def weight():
        fine = operators.dequantize_blockwise.default(codes, coarse, table, 256, torch.float32)
        return operators.dequantize_4bit.default(
            packed.view(-1, 1), fine + offset, BLOCK, kind, shape, torch.bfloat16
        )

    eager = linear_with(forward, weight)
    compiled = hotpass.compile(eager)
    x = torch.randn(512, shape[1], dtype=torch.bfloat16, device=device, requires_grad=True)
    assert_same_step(compiled, eager, x)
    assert "call" not in kinds(compiled)
    assert saved_bytes(compiled) == 0
