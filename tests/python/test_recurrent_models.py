"""Stock models reach the recurrence's kernels, and code that is not the stock one never does."""

import copy
import functools
import importlib.util
import inspect
import sys

import pytest
import torch
from frontend import graphs
from recurrences import long, step_by_step
from recurrent_models import stock_model
from transformers.integrations import use_kernel_func_from_hub_with_fallback
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import hotpass

OPERATOR = "hotpass.linear_recurrence"
RELATIVES = ["Qwen3Next", "Qwen3_5Moe", "OlmoHybrid", "GraniteMoeHybrid"]
RELATIVES += ["Bamba", "FalconH1", "NemotronH", "Zamba2"]
MODELS = ["Qwen3_5", "Mamba2", *map(long, RELATIVES)]


def delta_rule_by_steps(q, k, v, g, beta, **_):
    q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    return step_by_step(q * q.size(-1) ** -0.5, k, v, g, beta, delta_rule=True)


def mamba2_by_steps(x, dt, A, B, C, D, dt_bias, dt_limit, return_final_states, **_):
    dt = torch.nn.functional.softplus(dt + dt_bias).clamp(*dt_limit)
    out, state = step_by_step(C, B, x, dt * A, dt, delta_rule=False)
    out = out + D[:, None] * x
    return (out, state.mT) if return_final_states else out


def results_of(model, ids, **inputs):
    model.zero_grad()
    output = model(ids, labels=ids, **inputs)
    output.loss.backward()
    layers = getattr(output.get("past_key_values", output.get("cache_params")), "layers", [])
    kinds = ("conv_states", "recurrent_states")
    states = [getattr(layer, kind)[0] for layer in layers for kind in kinds if hasattr(layer, kind)]
    results = [output.loss, *states, *(p.grad for p in model.parameters())]
    return [x.detach() for x in results if x is not None]


def assert_near(got, want, tolerance):
    errors = [((a - b).norm() / (b.norm() + 1e-30)).item() for a, b in zip(got, want, strict=True)]
    assert all(error < tolerance for error in errors), errors


@pytest.mark.parametrize("name", MODELS)
def test_stock_model_matches_float64_steps(name, device, monkeypatch, texts):
    model = stock_model(name, 3, use_cache=True).to(device)
    exact = copy.deepcopy(model).double()
    exact.set_experts_implementation("eager")
    batches = [torch.randint(1, 64, (2, length), device=device) for length in (70, 19)]
    with monkeypatch.context() as patch:
        module = sys.modules[type(model).__module__]
        patch.setattr(module, "torch_chunk_gated_delta_rule", delta_rule_by_steps, raising=False)
        patch.setattr(module, "mamba2_chunk_scan", mamba2_by_steps, raising=False)
        expected = [results_of(exact, ids) for ids in batches]
    hotpass.compile(model, fullgraph=True)
    for ids, want in zip(batches, expected, strict=True):
        assert_near(results_of(model, ids), want, 1e-4)
    assert graphs() == 1
    # The layers share one function. Zamba2's layer of attention has a recurrence too.
    assert texts[0].count(f"{OPERATOR}.default") == (2 if name == "Zamba2" else 1)


def delta_inputs():
    q, k, v = torch.randn(3, 1, 9, 2, 4)
    return q, k, v, -torch.rand(1, 9, 2), torch.rand(1, 9, 2)


def call_delta_rule(module, *inputs, **settings):
    return module.torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **settings)


def import_text(name, text, folder, monkeypatch):
    path = folder / f"{name}.py"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=[])
    module = importlib.util.module_from_spec(spec)
    module.__path__.append(str(folder))
    monkeypatch.setitem(sys.modules, name, module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("old", "new", "is_stock"),
    [
        ("# And always", "# Always", True),
        ("** -0.5", "** -0.25", False),
        ("x * inv_norm", "x * inv_norm * 2", False),
    ],
    ids=["comment", "function", "helper"],
)
def test_only_an_unedited_copy_is_replaced(old, new, is_stock, tmp_path, monkeypatch, texts):
    text = "import torch\nimport torch.nn.functional as F\n"
    text += "from transformers.integrations import use_kernel_func_from_hub_with_fallback\n"
    text += "from transformers.utils import is_torchdynamo_exporting\n"
    text += "".join(map(inspect.getsource, [qwen.l2norm, qwen.torch_chunk_gated_delta_rule]))
    assert old in text
    module = import_text("copied_model", text.replace(old, new), tmp_path, monkeypatch)
    (tmp_path / "copied_model.py").write_text(text.replace(old, new) if is_stock else text)
    function = functools.partial(
        call_delta_rule, module, initial_state=torch.randn(1, 2, 4, 4), output_final_state=True
    )
    inputs = delta_inputs()
    compiled = hotpass.compile(lambda *xs: function(*xs), dynamic=False)
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
    assert (OPERATOR in texts[0]) == is_stock


def test_patch_after_compiling_is_noticed(monkeypatch):
    def function(*inputs):  # The reference ignores the documents.
        return call_delta_rule(qwen, *inputs, cu_seqlens=torch.tensor([0, 4, 9]))[0]

    compiled, inputs = hotpass.compile(function, dynamic=False), delta_inputs()
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
    monkeypatch.setattr(qwen, "l2norm", functools.wraps(qwen.l2norm)(lambda x, **_: x / 3))
    torch.testing.assert_close(compiled(*inputs), function(*inputs))


def test_forward_mode_traces_the_reference():
    def function(v):
        return torch.func.jvp(lambda v: call_delta_rule(qwen, q, k, v, g, beta)[0], (v,), (v,))

    q, k, v, g, beta = delta_inputs()
    torch.testing.assert_close(hotpass.compile(function, fullgraph=True)(v), function(v))


@pytest.mark.parametrize("name", [long("Qwen3_5"), long("Bamba")])
def test_sequence_continues_from_the_cache(name):
    @torch.no_grad()
    def logits_in_pieces(net):
        first = net(ids[:, :9], use_cache=True)
        return first.logits, net(ids[:, 9:], past_key_values=first.past_key_values).logits

    model, ids = stock_model(name, 2).eval(), torch.randint(1, 64, (2, 50))
    want = logits_in_pieces(model)
    torch.testing.assert_close(logits_in_pieces(hotpass.compile(model, fullgraph=True)), want)


# What the extensions compute, with their signatures. Their own kernels need a GPU.
EXTENSION = """
import torch
import torch.nn.functional as F
from recurrences import step_by_step

@torch.compiler.disable
def chunk_gated_delta_rule(q, k, v, g, beta, scale=None, initial_state=None,
        output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None, **kwargs):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    documents = zip(*(x.split(cu_seqlens.diff().tolist(), 1) for x in (q, k, v, g, beta)))
    outputs = [step_by_step(*each, delta_rule=True)[0] for each in documents]
    return torch.cat(outputs, 1) * q.size(-1) ** -0.5, None

def causal_conv1d_fn(x, weight, bias=None, seq_idx=None, initial_states=None, activation=None):
    documents = x.split(seq_idx.unique_consecutive(return_counts=True)[1].tolist(), 2)
    padded = [F.pad(each, (weight.size(1) - 1, 0)) for each in documents]
    outputs = [F.conv1d(each, weight[:, None], bias, groups=len(weight)) for each in padded]
    return F.silu(torch.cat(outputs, 2))

def mamba_chunk_scan_combined(x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None,
        initial_states=None, seq_idx=None, cu_seqlens=None, dt_softplus=False, dt_limit=None,
        return_final_states=False):
    dt = F.softplus(dt + dt_bias).clamp(*dt_limit)
    out, state = step_by_step(C, B, x, dt * A, dt, delta_rule=False, document_ids=seq_idx)
    out = out + D[:, None] * x
    return (out, state.mT) if return_final_states else out

def mamba_split_conv1d_scan_combined(zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size,
        initial_states=None, seq_idx=None, dt_limit=None, return_final_states=False,
        activation="silu", rmsnorm_weight=None, rmsnorm_eps=1e-6, outproj_weight=None,
        outproj_bias=None, headdim=None, ngroups=1, norm_before_gate=True):
    width = len(D) * headdim
    z, xBC, dt = zxbcdt.split([width, len(conv1d_weight), len(D)], -1)
    xBC = causal_conv1d_fn(xBC.mT, conv1d_weight, conv1d_bias, seq_idx).mT
    B, C = xBC[..., width:].unflatten(-1, (2, ngroups, -1)).unbind(2)
    x = xBC[..., :width].unflatten(-1, (-1, headdim))
    y = mamba_chunk_scan_combined(
        x, dt, A, B, C, 0, D, dt_bias=dt_bias, seq_idx=seq_idx, dt_limit=dt_limit)
    groups = (y.flatten(2) * F.silu(z)).chunk(ngroups, -1)
    y = torch.cat([F.rms_norm(g, g.shape[-1:], eps=rmsnorm_eps) for g in groups], -1)
    return F.linear(y * rmsnorm_weight, outproj_weight, outproj_bias)
"""
KERNELS = {
    "torch_chunk_gated_delta_rule": "chunk_gated_delta_rule",
    "causal_conv1d_fn": "causal_conv1d_fn",
    "mamba2_chunk_scan": "mamba_chunk_scan_combined",
    "mamba2_split_conv1d_scan_combined": "mamba_split_conv1d_scan_combined",
}


@pytest.mark.parametrize(
    ("name", "use_cache"), [long("Qwen3_5", False), ("Bamba", False), long("Bamba", True)]
)
def test_extension_keeps_packed_documents_apart(name, use_cache, tmp_path, monkeypatch, texts):
    model = stock_model(name, 1, use_cache=use_cache)
    module = sys.modules[type(model).__module__]
    extension = import_text("extension", EXTENSION, tmp_path, monkeypatch)
    extension.ops = extension.triton = extension  # where transformers looks for the kernels
    extension.gated_delta_rule = extension.ssd_combined = extension
    for reference in KERNELS.keys() & vars(module).keys():
        dispatch = use_kernel_func_from_hub_with_fallback(KERNELS[reference], "extension")
        monkeypatch.setattr(module, reference, dispatch(getattr(module, reference).__wrapped__))
    lengths = torch.tensor([2, 1, 35, 9])
    packing = {
        "seq_idx": torch.repeat_interleave(lengths)[None].int(),
        "cu_seq_lens_q": torch.tensor([0, *lengths.cumsum(0)]),
    }
    ids = torch.randint(1, 64, (1, 47))
    want = results_of(copy.deepcopy(model), ids, **packing)
    hotpass.compile(model, fullgraph=True)
    assert_near(results_of(model, ids, **packing), want, 1e-4)
    assert OPERATOR in texts[0]
