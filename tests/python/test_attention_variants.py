"""Every kind of attention runs in our kernels: on the CPU, on a GPU, and on emulated GPUs."""

import re

import pytest
import torch
import torch.nn.functional as F
from attention_variants import VARIANTS, check
from emulation import Emulator
from programs import BF16, Maker, assert_as_accurate_as_eager

import hotpass
from hotpass._runtime import kernels, nvrtc

each_variant = pytest.mark.parametrize("name", VARIANTS)


def assert_holds_no_scores(dumped):
    for half in ("forward", "backward"):
        assert re.findall(r"= (attention|matmul|aten\.(?!randint))", dumped(half))[:1] == [
            "attention"
        ]
        assert "matmul(" not in dumped(half)
        assert not re.search(r"\[2, 2, [12]\d\d, 2\d\d\]\{", dumped(f"{half}-plan"))


@each_variant
def test_variant(name, device, dumped):
    check(VARIANTS[name], torch.bfloat16 if device == "cuda" else torch.float32, device, [300])
    assert_holds_no_scores(dumped)


@each_variant
@pytest.mark.parametrize("capability", [86, 90])
def test_variant_on_emulated_card(name, capability, monkeypatch):
    """Each kernel must also compile for a real card of its kind."""
    emulator = Emulator(capability)
    monkeypatch.setattr(kernels, "toolchain", lambda device: emulator)
    check(VARIANTS[name], torch.bfloat16, "cpu", [150])
    templates = [source for source in emulator.sources if source.is_template]
    assert {"hotpass_flash_forward", "hotpass_flash_prepare"} <= {s.name for s in templates}
    cards = ["sm_90"] if capability == 90 else ["sm_80", "sm_86", "sm_89", "sm_100", "sm_120"]
    for number, source in enumerate(templates, list(VARIANTS).index(name)):
        card = cards[number % len(cards)]
        assert nvrtc.compile_with(nvrtc.library(), source, card).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("name", "is_deterministic"),
    [("wide", False), ("widest", False), ("latent", True), ("flex wide bias", True)],
)
def test_wide_heads_with_more_shared_memory(name, is_deterministic, monkeypatch, request):
    monkeypatch.setattr(kernels, "toolchain", lambda device: Emulator(80))
    if is_deterministic:
        request.getfixturevalue("deterministic")
    check(VARIANTS[name], torch.bfloat16, "cpu", [150])


@pytest.mark.parametrize("capability", [86, 90])
def test_any_schedule_covers_each_task_once(capability, monkeypatch):
    """A part of a group in each task, a whole group, and sections that leave a remainder."""
    monkeypatch.setattr(kernels, "toolchain", lambda device: Emulator(capability))

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    compiled = hotpass.compile(attend)
    for batch, length in [(2, 130), (5, 40), (7, 20)]:
        heads = [Maker("cpu")(batch, count, length, 16, dtype=BF16) for count in (6, 1, 1)]
        assert_as_accurate_as_eager(attend, heads, compiled)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", [name for name in VARIANTS if name.startswith("flex")])
def test_float32_on_a_gpu(name, dumped):
    check(VARIANTS[name], torch.float32, "cuda", [300])
    assert_holds_no_scores(dumped)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_many_float32_scores_are_not_stored(dumped):
    check(VARIANTS["written sinks and cap"], torch.float32, "cuda", [4100])
    assert_holds_no_scores(dumped)


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("flex documents", 86),
        ("flex cap", 80),
        ("flex table", 90),
        ("flex vectors", 89),
        ("empty rows, odd width", 86),
    ],
)
def test_float32_on_emulated_card(name, capability, monkeypatch):
    emulator = Emulator(capability)
    monkeypatch.setattr(kernels, "toolchain", lambda device: emulator)
    check(VARIANTS[name], torch.float32, "cpu", [150])
    backward = next(source for source in emulator.sources if "flash_backward" in source.name)
    assert nvrtc.compile_with(nvrtc.library(), backward, f"sm_{capability}").startswith(b"\x7fELF")
