"""A lookup whose result nothing uses still raises on a bad index."""

import pytest
import torch
import torch.nn.functional as F

import hotpass

LOOKUPS = {
    "embedding": lambda table, ids: F.embedding(ids, table),
    "indexing": lambda table, ids: table[ids].sum(),
    "scatter": lambda table, ids: table.index_add(0, ids, table[:3]),
    "loss": lambda table, ids: F.cross_entropy(table[:3], ids),
    "bag": lambda table, ids: F.embedding_bag(ids[None], table),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_bad_index_raises(name):
    @hotpass.compile(fullgraph=True)
    def f(table, ids):
        LOOKUPS[name](table, ids)
        return table.sin()

    table = torch.randn(5, 4, requires_grad=True)
    torch.testing.assert_close(f(table, torch.tensor([0, 1, 2])), table.sin())
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)index|range|bounds"):
        f(table, torch.tensor([0, 9, 2]))
