"""Complex multiplication, on real tensors whose last axis holds the two parts."""

import torch

_library = torch.library.Library("hotpass", "FRAGMENT")
_library.define("multiply_pairs(Tensor a, Tensor b, bool conjugate_a, bool conjugate_b) -> Tensor")
MULTIPLY_PAIRS = torch.ops.hotpass.multiply_pairs.default


def _multiply(a: torch.Tensor, b: torch.Tensor, *conjugates: bool) -> torch.Tensor:
    (p, q), (r, s) = (
        (x[..., 0], -x[..., 1] if conjugate else x[..., 1])
        for x, conjugate in zip((a, b), conjugates, strict=True)
    )
    return torch.stack((p * r - q * s, p * s + q * r), -1)


_library.impl("multiply_pairs", _multiply, "CompositeExplicitAutograd")
