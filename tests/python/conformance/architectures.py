"""Tiny, randomly initialised transformers models, trained for one step at each of two sizes."""

import copy
import traceback
from unittest import mock

import torch
import transformers as hf

import hotpass
from conformance.compare import calls_left_to_torch

VOCABULARY = 99
STACK = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
TEXT = {**STACK, "vocab_size": VOCABULARY, "pad_token_id": 0, "use_cache": False}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
PAIR = {
    "d_model": 32,
    "vocab_size": VOCABULARY,
    "use_cache": False,
    "pad_token_id": 0,
    "decoder_start_token_id": 1,
    **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
WAVES = {
    **STACK,
    "conv_dim": (8, 8),
    "conv_stride": (4, 2),
    "conv_kernel": (6, 3),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 2]}


def tokens(batch, length):
    ids = torch.randint(5, VOCABULARY, (batch, length))
    mask = torch.ones_like(ids)
    mask[1:, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def translations(batch, length):
    return {**tokens(batch, length), "labels": torch.randint(5, VOCABULARY, (batch, length - 3))}


def images(batch, length):
    return {"pixel_values": torch.randn(batch, 3, 32, 32), "labels": torch.randint(2, (batch,))}


def channels_last_images(batch, length):
    pixels = torch.randn(batch, 3 * length + 2, 3 * length, 3).permute(0, 3, 1, 2)
    return {"pixel_values": pixels, "labels": torch.randint(2, (batch,))}


def sounds(batch, length):
    return {"input_values": torch.randn(batch, 20 * length), "labels": torch.randint(2, (batch,))}


def speech(batch, length):
    labels = torch.randint(5, VOCABULARY, (batch, length))
    return {"input_features": torch.randn(batch, 8, 20), "labels": labels}


# For each name: the class, its settings and its inputs.
MODELS = {
    "llama": ("LlamaForCausalLM", GROUPED, tokens),
    "qwen3": ("Qwen3ForCausalLM", GROUPED, tokens),
    "gemma2": ("Gemma2ForCausalLM", {**GROUPED, "sliding_window": 4}, tokens),
    # In float32, the gradient of its default experts branches on data, and cannot be traced.
    "mixtral": (
        "MixtralForCausalLM",
        {**GROUPED, "num_local_experts": 4, "experts_implementation": "batched_mm"},
        tokens,
    ),
    "phi": ("PhiForCausalLM", TEXT, tokens),
    "gpt2": ("GPT2LMHeadModel", TEXT, tokens),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT, tokens),
    "opt": ("OPTForCausalLM", {**TEXT, "ffn_dim": 48}, tokens),
    "bloom": ("BloomForCausalLM", TEXT, tokens),
    "bert": ("BertForMaskedLM", TEXT, tokens),
    "roberta": ("RobertaForMaskedLM", TEXT, tokens),
    "albert": ("AlbertForMaskedLM", {**TEXT, "embedding_size": 16}, tokens),
    "deberta": (
        "DebertaV2ForMaskedLM",
        {**TEXT, "relative_attention": True, "pos_att_type": ["c2p", "p2c"], "position_buckets": 8},
        tokens,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {**PAIR, "d_kv": 8, "d_ff": 48, "num_layers": 2},
        translations,
    ),
    "bart": ("BartForConditionalGeneration", PAIR, translations),
    "vit": ("ViTForImageClassification", {**STACK, "image_size": 32, "patch_size": 8}, images),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        images,
    ),
    "convnext": ("ConvNextForImageClassification", {**STAGES, "num_stages": 2}, images),
    "poolformer": ("PoolFormerForImageClassification", {**STAGES, "num_encoder_blocks": 2}, images),
    "resnet": (
        "ResNetForImageClassification",
        {**STAGES, "embedding_size": 8, "layer_type": "basic"},
        channels_last_images,
    ),
    "wav2vec2": ("Wav2Vec2ForSequenceClassification", WAVES, sounds),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**PAIR, "num_mel_bins": 8, "max_source_positions": 10},
        speech,
    ),
    "mamba": ("MambaForCausalLM", {**TEXT, "state_size": 4}, tokens),
    "mamba2": (
        "Mamba2ForCausalLM",
        {**TEXT, "state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 4},
        tokens,
    ),
}


def names(device):
    return list(MODELS)


def check(name, device, samples, seed=0):
    return outcome(lambda: assert_trains_like_eager(name, device, seed))


def outcome(assertion):
    """Describes it as `opinfo.check` does."""
    failures = []
    with calls_left_to_torch() as calls:
        try:
            assertion()
        except Exception:
            failures.append(traceback.format_exc()[-2000:])
    return {"passed": 1 - len(failures), "excused": 0, "failures": failures, "calls": sorted(calls)}


def assert_trains_like_eager(name, device, seed=0):
    class_name, settings, make_batch = MODELS[name]
    torch.manual_seed(seed)
    torch._dynamo.reset()
    hf.logging.set_verbosity_error()
    # DeBERTa's module uses this decorator, which the newest torch no longer has.
    script = getattr(torch.jit, "script", lambda function: function)
    with mock.patch.object(torch.jit, "script", script, create=True):
        kind = getattr(hf, class_name)
    eager = kind(kind.config_class(**settings)).to(device)
    if make_batch is channels_last_images:
        eager.to(memory_format=torch.channels_last)
    for module in eager.modules():  # Batch norm trains, and nothing draws random numbers.
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    model = hotpass.compile(copy.deepcopy(eager))

    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for size in ((3, 9), (5, 12)):
        batch = {key: value.to(device) for key, value in make_batch(*size).items()}
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            got, want = _step(model, batch), _step(eager, batch)
        assert got.keys() == want.keys()
        # Some gradients are zero but for rounding, as that of a key's bias is.
        noise = 1e-7 * max(p.grad.norm() for p in eager.parameters() if p.grad is not None)
        for key, value in want.items():
            error = (got[key] - value).norm()
            assert error <= 1e-4 * value.norm() + noise, f"{key} at {size} is off by {error}"
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs, "nothing was compiled"


def _step(model, batch):
    """The loss, the gradients and the buffers, by name."""
    model.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    buffers = {name: buffer.float() for name, buffer in model.named_buffers()}
    return {"loss": loss.detach(), **gradients, **buffers}
