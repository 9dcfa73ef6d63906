"""Dropout with exactly the mask that eager would draw. The core's own rule draws another."""

import torch

_library = torch.library.Library("hotpass", "FRAGMENT")
_library.define(
    "eager_dropout(Tensor x, float p, bool? train) -> (Tensor, Tensor)",
    tags=(torch.Tag.nondeterministic_seeded,),
)
_library.define(
    "eager_bernoulli(Tensor like, float p=0.5) -> Tensor",
    tags=(torch.Tag.nondeterministic_seeded,),
)
EAGER_BERNOULLI = torch.ops.hotpass.eager_bernoulli.default
EAGER_DROPOUT = torch.ops.hotpass.eager_dropout.default  # has the schema of `native_dropout`


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if x.is_cuda and 0 < p < 1:
        return torch.native_dropout(x, p, train)
    # Elsewhere eager multiplies by noise, which it fills in the memory order of `x`.
    noise = torch.dropout(torch.ones_like(x), p, train is not False)
    return x * noise, noise != 0


def _bernoulli(like: torch.Tensor, p: float = 0.5) -> torch.Tensor:
    return torch.empty_like(like).bernoulli_(p)


_library.impl("eager_bernoulli", _bernoulli, "CompositeExplicitAutograd")
_library.impl("eager_dropout", _dropout, "CompositeExplicitAutograd")
