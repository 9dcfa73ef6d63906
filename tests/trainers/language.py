"""A tiny language model, and text of many lengths for it."""

import torch
import torch._dynamo
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

VOCABULARY = 101


def new_model():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=None,
    )
    return LlamaForCausalLM(config)


def sentences(count, seed):
    """Each counts upwards from somewhere, which a model can learn."""
    random = torch.Generator().manual_seed(seed)
    starts = torch.randint(3, VOCABULARY - 20, (count,), generator=random).tolist()
    lengths = torch.randint(5, 20, (count,), generator=random).tolist()
    pairs = zip(starts, lengths, strict=True)
    return [
        {"input_ids": torch.arange(start, start + length), "unused": 0} for start, length in pairs
    ]


def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "labels": ids.masked_fill(ids == 0, -100),
    }


def loader(count, seed):
    return torch.utils.data.DataLoader(sentences(count, seed), batch_size=4, collate_fn=collate)


def graphs():
    """How many graphs Dynamo has compiled in this test."""
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
