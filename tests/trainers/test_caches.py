"""The kinds of key-value cache in transformers hold what they hold in eager."""

import copy

import pytest
import torch
import transformers

import hotpass

DECODER = {
    "num_hidden_layers": 6,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 24,
}
SEQUENCE_TO_SEQUENCE = {
    "d_model": 16,
    **{f"{half}_layers": 4 for half in ("encoder", "decoder")},
    **{f"{half}_attention_heads": 2 for half in ("encoder", "decoder")},
    **{f"{half}_ffn_dim": 24 for half in ("encoder", "decoder")},
}
MODELS = {
    "mistral": {**DECODER, "sliding_window": 4},
    "qwen2": {**DECODER, "sliding_window": 4, "use_sliding_window": True, "max_window_layers": 3},
    "bart": SEQUENCE_TO_SEQUENCE,
}


@pytest.mark.parametrize("kind", MODELS)
def test_cache_that_is_filled_and_then_continued(kind):
    config = transformers.AutoConfig.for_model(kind, vocab_size=32, **MODELS[kind])
    head = "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()
    eager, ids = copy.deepcopy(model), torch.randint(3, 32, (2, 10))

    def call(model, part, **cache):
        if config.is_encoder_decoder:
            return model(ids, decoder_input_ids=part, use_cache=True, **cache)
        return model(part, **cache)

    def step(model):
        first = call(model, ids[:, :7])
        second = call(model, ids[:, 7:], past_key_values=first.past_key_values)
        (first.logits.square().sum() + second.logits.square().sum()).backward()
        gradients = [parameter.grad for parameter in model.parameters()]
        return first.logits, second.logits, list(second.past_key_values), gradients

    torch.testing.assert_close(step(hotpass.compile(model)), step(eager), atol=1e-4, rtol=1e-4)
