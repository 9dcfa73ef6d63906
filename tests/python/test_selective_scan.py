"""Mamba's selective scan, and the models of transformers that reach it."""

import copy
import importlib
import json
import sys

import pytest
import torch
import transformers
from frontend import graphs
from test_scans import assert_like_float64

import hotpass
from hotpass._ops.selective_scan import selective_scan
from hotpass._runtime import nvrtc


def step_by_step(u, delta, a, b, c):
    state, rows = u.new_zeros(u.size(0), *a.shape), []
    for t in range(u.size(1)):
        time = delta[:, t, :, None]
        state = (time * a).exp() * state + time * u[:, t, :, None] * b[:, t, None]
        rows.append((state * c[:, t, None]).sum(-1))
    return torch.stack(rows, 1), state


def operands(batch, length, channels, states, device, dtype=torch.float32):
    u, b, c = (torch.randn(batch, length, width) for width in (channels, states, states))
    tensors = u, torch.rand_like(u), -torch.rand(channels, states).square() * 4, b, c
    return [x.to(device, dtype) for x in tensors]


SETTINGS = [
    (64, 16, torch.float32, 2e-6),
    (37, 21, torch.float64, 1e-12),
    (8, 4, torch.bfloat16, 8e-3),
]


@pytest.mark.parametrize(("channels", "states", "dtype", "tolerance"), SETTINGS)
def test_operator(channels, states, dtype, tolerance, device):
    compiled = hotpass.compile(selective_scan, fullgraph=True)
    for batch, length in (2, 41), (3, 16), (2, 3):
        inputs = operands(batch, length, channels, states, device, dtype)
        for function in compiled, selective_scan:
            assert_like_float64(function, step_by_step, inputs, tolerance)
    assert graphs() == 1


@pytest.mark.parametrize(("channels", "states", "dtype", "tolerance"), SETTINGS[1:])
def test_operator_as_cuda(channels, states, dtype, tolerance, emulated_cuda):
    inputs = operands(2, 35, channels, states, "cpu", dtype)
    assert_like_float64(hotpass.compile(selective_scan), step_by_step, inputs, tolerance)
    sources = [source for source in emulated_cuda.sources if "struct Walk" in source.text]
    assert len(sources) == 2
    for source, card in zip(sources, ("sm_75", "sm_90"), strict=True):
        assert nvrtc.compile_with(nvrtc.library(), source, card).startswith(b"\x7fELF")


def test_the_states_of_all_steps_are_never_held(device):
    inputs = [x.requires_grad_() for x in operands(2, 256, 64, 16, device)]
    compiled = hotpass.compile(lambda *xs: selective_scan(*xs)[0].sum())
    compiled(*inputs).backward()
    (graph,) = json.loads(hotpass.explain(compiled).to_json())["graphs"]
    assert graph["memory"]["peak_bytes"] < inputs[0].nbytes * 16


def build(name, device):
    shared = {"vocab_size": 50, "hidden_size": 24, "num_hidden_layers": 4, "use_cache": False}
    hybrid = {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    hybrid |= {"mamba_d_state": 8, "attn_layer_period": 8, "attn_layer_offset": 5}
    settings = {
        "Jamba": {**hybrid, "num_experts": 1, "num_experts_per_tok": 1, "num_hidden_layers": 6},
        "Zamba": {
            **hybrid,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_hidden_layers": 9,
            "tie_word_embeddings": False,
        },
    }
    config = getattr(transformers, f"{name}Config")(**shared | settings.get(name, {}))
    config.initializer_range = 0.2
    return transformers.AutoModelForCausalLM.from_config(config).to(device)


def assert_trains_like_float64(model, device, lengths=(19, 34)):
    def step(model, ids):
        model.zero_grad()
        result = model(ids, labels=ids)
        result.loss.backward()
        return [result.logits, *(p.grad for p in model.parameters())]

    wide, compiled = copy.deepcopy(model).double(), hotpass.compile(model, fullgraph=True)
    for length in lengths:
        ids = torch.randint(50, (2, length), device=device)
        for actual, wanted in zip(step(compiled, ids), step(wide, ids), strict=True):
            error = (actual - wanted).abs().max()
            assert error <= 1e-4 * wanted.abs().max() + 1e-9
    assert graphs() == 1


@pytest.mark.parametrize("name", ["Mamba", "FalconMamba", "Jamba", "Zamba"])
def test_model(name, device, texts, traced):
    model = build(name, device)
    assert_trains_like_float64(model, device)
    assert "hotpass.selective_scan_backward" in texts[0]
    assert len(traced) < model.config.num_hidden_layers and len(traced) <= 4


EXTENSION = """
import torch, torch.nn.functional as F

def selective_scan_fn(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False,
                      return_last_state=False):
    assert not torch.compiler.is_compiling()
    from test_selective_scan import step_by_step
    out, last = step_by_step(u.mT, F.softplus(delta.mT + delta_bias), A, B.mT, C.mT)
    out = (out.mT + u * D[:, None]) * F.silu(z)
    return (out, last) if return_last_state else out

def mamba_inner_fn(xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight,
                   out_proj_weight, out_proj_bias, A, B=None, C=None, D=None, delta_bias=None,
                   B_proj_bias=None, C_proj_bias=None, delta_softplus=True):
    x, z = xz.chunk(2, 1)
    x = F.pad(x, (conv1d_weight.size(2) - 1, 0))
    x = F.silu(F.conv1d(x, conv1d_weight, conv1d_bias, groups=x.size(1)))
    delta, B, C = (x_proj_weight @ x).split([delta_proj_weight.size(1), A.size(1), A.size(1)], 1)
    out = selective_scan_fn(x, delta_proj_weight @ delta, A, B, C, D, z, delta_bias, True)
    return F.linear(out.mT, out_proj_weight, out_proj_bias)
"""


@pytest.mark.parametrize("trains", [True, False])
def test_with_the_extension(trains, tmp_path, monkeypatch, texts):
    """In training the model calls its fused mixer, and else its scan."""
    folder = tmp_path / "mamba_ssm" / "ops"
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder / "selective_scan_interface.py").write_text(EXTENSION)
    (folder.parent / "__init__.py").write_text("from .ops.selective_scan_interface import *")
    monkeypatch.syspath_prepend(tmp_path)
    name = "transformers.models.mamba.modeling_mamba"
    monkeypatch.setattr(name, importlib.import_module(name))
    monkeypatch.delitem(sys.modules, name)
    try:
        config = transformers.MambaConfig(
            vocab_size=50, hidden_size=24, num_hidden_layers=2, use_cache=False
        )
        model = importlib.import_module(name).MambaForCausalLM(config).train(trains)
        assert_trains_like_float64(model, "cpu", [19])
    finally:
        for module in [module for module in sys.modules if module.startswith("mamba_ssm")]:
            del sys.modules[module]
    assert "hotpass.selective_scan_backward" in texts[0]
