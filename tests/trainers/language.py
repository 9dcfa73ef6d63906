"""A tiny language model, and text of many lengths for it."""

import torch
import torch._dynamo
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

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


def new_tokenizer():
    """Each word is a number, and is its own id."""
    names = ["[0]", "[1]", *map(str, range(2, VOCABULARY))]
    words = Tokenizer(WordLevel({name: i for i, name in enumerate(names)}, unk_token="2"))
    words.pre_tokenizer = WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[0]", eos_token="[1]")


def texts(count, seed):
    return [" ".join(map(str, row["input_ids"].tolist())) for row in sentences(count, seed)]
