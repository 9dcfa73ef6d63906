"""Small stock models of transformers that have a gated delta rule or Mamba2's recurrence."""

import transformers as hf

_COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0),
}
_ATTENTION = {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
_DELTA = {
    **_ATTENTION,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_MAMBA = {
    **_ATTENTION,
    "mamba_n_heads": 4,
    "mamba_d_head": 16,
    "mamba_n_groups": 2,
    "mamba_d_state": 8,
    "mamba_chunk_size": 16,
}


def settings_of(name, layers):
    """`layers` recurrent layers and, in most hybrids, then one of attention."""
    types = ["linear_attention"] * layers + ["full_attention"]
    hybrid = {"num_hidden_layers": layers + 1, "layer_types": types}
    return {
        "Qwen3_5": {**_DELTA, **hybrid, "head_dim": 32},
        "Qwen3_5Moe": {**_DELTA, **hybrid, **_EXPERTS, "head_dim": 32},
        "Qwen3Next": {**_DELTA, **hybrid, **_EXPERTS, "head_dim": 32},
        "OlmoHybrid": {**_DELTA, **hybrid},
        "Mamba2": {
            "num_hidden_layers": layers,
            "num_heads": 4,
            "head_dim": 16,
            "n_groups": 2,
            "state_size": 8,
            "chunk_size": 16,
        },
        "GraniteMoeHybrid": {
            **_MAMBA,
            **hybrid,
            "num_local_experts": 4,
            "shared_intermediate_size": 16,
        },
        "Bamba": {**_MAMBA, "num_hidden_layers": layers + 1, "attn_layer_indices": [layers]},
        "FalconH1": {**_MAMBA, "num_hidden_layers": layers, "mamba_d_ssm": 64},
        "NemotronH": {
            **_ATTENTION,
            "layers_block_type": [*types, "mlp"],
            "head_dim": 16,
            "mamba_num_heads": 4,
            "mamba_head_dim": 16,
            "n_groups": 2,
            "ssm_state_size": 8,
            "chunk_size": 16,
        },
        "Zamba2": {
            **_ATTENTION,
            "num_hidden_layers": layers + 1,
            "layers_block_type": [*types[:-1], "hybrid"],
            "n_mamba_heads": 4,
            "mamba_d_state": 8,
            "chunk_size": 16,
        },
    }[name]


def stock_model(name, layers, **changes):
    model_class = getattr(hf, f"{name}ForCausalLM")
    settings = {**_COMMON, "use_cache": False, **settings_of(name, layers), **changes}
    return model_class(model_class.config_class(**settings))
