"""Qwen-VL trains with no fallback, and compiles once for any number and size of images."""

import copy

import pytest
import torch
import transformers
from language import graphs

import hotpass

IMAGE, START, END = 60, 61, 62
TOWERS = {
    "Qwen3VL": {"num_position_embeddings": 16, "deepstack_visual_indexes": [1]},
    "Qwen2_5_VL": {"window_size": 8, "fullatt_block_indexes": [1]},
}


def new_model(family):
    text = {
        "vocab_size": 64,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]},
    }
    vision = {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "patch_size": 2,
        "out_hidden_size": 32,
        **TOWERS[family],
    }
    tokens = {"image_token_id": IMAGE, "vision_start_token_id": START, "vision_end_token_id": END}
    kind = getattr(transformers, f"{family}ForConditionalGeneration")
    config = kind.config_class(text_config=text, vision_config=vision, video_token_id=63, **tokens)
    return kind(config).train()


def batch(*grids):
    """One image for each row, of that many patches in height and width."""
    rows = [[5, START, *[IMAGE] * (h * w // 4), END, 7, 8, 9] for h, w in grids]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "mm_token_type_ids": (ids == IMAGE).int(),
        "labels": ids.masked_fill((ids == 0) | (ids == IMAGE), -100),
        "pixel_values": torch.randn(sum(h * w for h, w in grids), 24),
        "image_grid_thw": torch.tensor([(1, h, w) for h, w in grids]),
        "use_cache": False,
    }


@pytest.mark.parametrize("family", TOWERS)
def test_follows_eager_and_settles_on_changing_images(family):
    eager, counts = new_model(family), []
    compiled = hotpass.compile(copy.deepcopy(eager))
    for grids in [
        [(4, 4), (4, 6)],
        [(6, 6), (4, 8)],
        [(8, 4), (10, 6), (4, 4)],
        [(6, 10), (8, 8)],
        [(12, 4), (4, 14), (4, 4), (6, 8), (2, 2)],
        [(10, 10), (6, 4)],
    ]:
        inputs, results = batch(*grids), []
        for model in (eager, compiled):
            loss = model(**inputs).loss
            results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
        counts.append(graphs())
    assert counts[0] == counts[-1] <= 4, counts
