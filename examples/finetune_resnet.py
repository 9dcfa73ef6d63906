"""Fine-tunes a pretrained ResNet eagerly and with Hotpass, and compares the loss curves.

The images are noisy stripes, and the class is their direction. Needs timm, which downloads the
model once.
"""

import argparse
import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import timm
import torch
import torch.nn.functional as F
from curves import compare_curves

import hotpass

CLASSES = 8
Batch = tuple[torch.Tensor, torch.Tensor]


def stripes(count: int, side: int, device: str) -> Batch:
    labels = torch.randint(CLASSES, (count,))
    angle = (labels * math.pi / CLASSES).view(count, 1, 1, 1)
    at = torch.arange(side)
    across = angle.cos() * at + angle.sin() * at[:, None]
    pitch, phase = 0.3 + torch.rand(count, 1, 1, 1) / 2, 6 * torch.rand(count, 3, 1, 1)
    images = (pitch * across + phase).sin() + torch.randn(count, 3, side, side) / 2
    return images.to(device), labels.to(device)


def train(model: Any, batches: Sequence[Batch]) -> Iterator[float]:
    """Takes one step for each batch, and yields its loss."""
    head = list(model.get_classifier().parameters())  # which is new, and so learns faster
    body = [p for p in model.parameters() if all(p is not other for other in head)]
    groups = [{"params": body, "lr": 1e-4}, {"params": head, "lr": 1e-2}]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    for images, labels in batches:
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18.a1_in1k", help="a name that timm knows")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--side", type=int, default=64)
    parser.add_argument("--tolerance", type=float, default=0.02, help="the largest gap allowed")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    if min(options.steps, options.batch - 1, options.side) < 1:
        parser.error("--steps and --side must be at least 1, and --batch at least 2")

    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # so that the curves differ by float32's rounding alone
    batches = [stripes(options.batch, options.side, options.device) for _ in range(options.steps)]
    model = timm.create_model(options.model, pretrained=True, num_classes=CLASSES)
    model.to(options.device).train()
    eager = train(copy.deepcopy(model), batches)
    compare_curves(eager, train(hotpass.compile(model), batches), options.tolerance)


if __name__ == "__main__":
    main()
