"""Generated kernels, on the CPU, on emulated warps and on a GPU if there is one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from programs import PROGRAMS, Maker, assert_as_accurate_as_eager

import hotpass
from hotpass import _core
from hotpass._runtime import nvrtc

each_program = pytest.mark.parametrize("program", PROGRAMS)
OLD_CARDS = ["sm_61", "sm_70"]
NEW_CARDS = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


@each_program
def test_program(program, device):
    assert_as_accurate_as_eager(*program(Maker(device)))


def compilers():
    """NVRTC and the cards that it compiles for. NVRTC 13 has dropped the old ones."""
    found = [(nvrtc.library(), card) for card in NEW_CARDS]
    if path := os.environ.get("HOTPASS_TEST_NVRTC12"):
        found += [(nvrtc.open_library(Path(path)), card) for card in OLD_CARDS]
    return found


@each_program
def test_program_as_cuda(program, emulated_cuda):
    assert_as_accurate_as_eager(*program(Maker("cpu")))
    assert emulated_cuda.sources
    # Each kernel for three cards, and each card for a third of the kernels.
    for number, source in enumerate(emulated_cuda.sources, PROGRAMS.index(program)):
        for compiler, card in compilers()[number % 3 :: 3]:
            assert nvrtc.compile_with(compiler, source, card).startswith(b"\x7fELF")


def test_cuda_kernels_stay_in_bounds():
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    script = """
import emulation, programs, torch
from hotpass._runtime import kernels
emulator = emulation.Emulator()
kernels.toolchain = lambda device: emulator
for program in programs.PROGRAMS:
    torch.manual_seed(0)
    programs.assert_as_accurate_as_eager(*program(programs.Maker("cpu")))
"""
    environment = {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    subprocess.run(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parent,
        env=os.environ | environment,
        check=True,
    )


def dropout_facts(device):
    compiled = hotpass.compile(lambda x: F.dropout(x, 0.25) + F.dropout(x, 0.5) * 16)
    x = torch.ones(96, 200, device=device, requires_grad=True)
    torch.manual_seed(3)
    y = compiled(x)
    first, second = y % 32 != 0, y >= 32
    assert abs(first.float().mean() - 0.75) < 0.015
    assert abs(second.float().mean() - 0.5) < 0.015
    assert abs((first & second).float().mean() - 0.375) < 0.015
    assert abs((second & second.roll(1, 1)).float().mean() - 0.25) < 0.015
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(compiled(x), y)
    torch.manual_seed(3)
    assert torch.equal(compiled(x), y)
    return y


def test_messages_are_sorted_by_destination(device, request, dumped):
    nodes = 140_000  # whose table is larger than any L2 cache
    if device == "cpu":
        small_cache = _core.Target(cuda=True, capability=90, processors=4, cache_bytes=1024)
        request.getfixturevalue("emulated_cuda").target, nodes = small_cache, 20

    def pass_messages(x, weights, source, target):
        return torch.zeros_like(x).index_add(0, target, x[source] * weights)

    new, edges = Maker(device), 4 * nodes + 1
    ends = new.integers(nodes, edges), new.integers(nodes, edges)
    assert_as_accurate_as_eager(pass_messages, [new(nodes, 4, 64), new(edges, 4, 1), *ends])
    assert all("aten.sort" in dumped(f"{half}-plan") for half in ("forward", "backward"))


def test_many_rows_add_into_copies_of_a_small_table(device, request, dumped):
    if device == "cpu":
        request.getfixturevalue("emulated_cuda")

    def f(table, buckets, scores):
        biased = scores + F.embedding(buckets, table).permute(2, 0, 1)
        counts = buckets.new_ones(8).index_add(0, buckets.flatten(), buckets.flatten())
        return biased.sin(), counts

    new = Maker(device)
    table = torch.nn.Parameter(new(8, 3))
    assert_as_accurate_as_eager(f, [table, new.integers(8, 181, 190), new(3, 181, 190)])
    assert all("% 512" in dumped(f"{half}-plan") for half in ("forward", "backward"))


def test_positions_beyond_32_bits_keep_their_wide_accesses(device, request):
    emulator = request.getfixturevalue("emulated_cuda") if device == "cpu" else None
    x = torch.empty_strided((3, 64), (1 << 30, 1), dtype=torch.bfloat16, device=device)
    x.copy_(torch.randn(3, 64))  # The memory between the rows is never touched.
    compiled = hotpass.compile(lambda x: x.float().log_softmax(1), dynamic=False)
    torch.testing.assert_close(compiled(x), x.float().log_softmax(1))
    if emulator:
        large = emulator.sources[-1]
        assert "using Index = i64" in large.text and "[k], p0 + " in large.text
        assert nvrtc.compile_with(nvrtc.library(), large, "sm_90").startswith(b"\x7fELF")


def test_dropout(device):
    dropout_facts(device)


def test_both_back_ends_draw_the_same_mask(request):
    on_cpu = dropout_facts("cpu")
    torch._dynamo.reset()
    emulator = request.getfixturevalue("emulated_cuda")
    assert torch.equal(dropout_facts("cpu"), on_cpu)
    assert emulator.sources


def test_cuda_kernel_refuses_a_bad_index(emulated_cuda):
    compiled = hotpass.compile(lambda table, ids: table[ids] + 1)
    with pytest.raises(IndexError):
        compiled(torch.randn(5, 8), torch.tensor([0, 5]))
    assert "index out of range in aten.index.Tensor at" in emulated_cuda.sources[0].text


@pytest.mark.parametrize(
    "name", ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sigmoid"]
)
def test_elementary_function_is_good_to_a_few_units(name, device):
    sizes = torch.cat(
        [torch.logspace(-44, 38, 4000, dtype=torch.float64), torch.linspace(0, 110, 20001)]
    )
    special = torch.tensor([torch.inf, torch.nan])
    x = torch.cat([sizes, special, -sizes, -special]).float().to(device)
    got = hotpass.compile(lambda t: getattr(torch, name)(t))(x)
    want = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(got, want, rtol=4 * torch.finfo().eps, atol=2e-38, equal_nan=True)
