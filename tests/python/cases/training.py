"""What tensor compilers get wrong about gradients, randomness and state."""

import torch
import torch.nn as nn
import torch.nn.functional as F


def dynamic_lengths_train_through_padded_residual_blocks(compile, device):
    """Residual blocks over a buffer one slot longer than the input train at several sizes,
    including batch 1."""
    norms = nn.ModuleList(nn.RMSNorm(16) for _ in range(2)).to(device)
    mixes = nn.ModuleList(nn.Linear(16, 16) for _ in range(2)).to(device)

    def fn(x):
        h = x.new_zeros(x.shape[0], x.shape[1] + 1, 16)
        h[:, 1:] = x
        for norm, mix in zip(norms, mixes, strict=True):
            h = h + mix(norm(h + 0.5))
        return h.square().mean()

    f = compile(fn, dynamic=True)
    results = []
    for batch, length in ((3, 7), (5, 18), (1, 4)):
        x = torch.randn(batch, length, 16, device=device, requires_grad=True)
        loss = f(x)
        results.append(
            (
                loss.detach(),
                torch.autograd.grad(loss, [x, *norms.parameters(), *mixes.parameters()]),
            )
        )
    return results


def checkpointed_dropout_reuses_its_mask(compile, device):
    """Recomputed dropout uses the forward mask, whose entries are independent and new on each
    call."""

    def block(x):
        return F.dropout(x.permute(0, 2, 1).contiguous(), 0.5).square()

    f = compile(lambda x: torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False))
    facts, masks = [], []
    for _ in range(2):
        x = (torch.rand(4, 48, 64, device=device) + 1).requires_grad_()
        out = f(x)
        out.sum().backward()
        kept = out != 0
        masks.append(kept)
        facts.append(
            {
                "backward_mask_matches": torch.equal(kept, x.grad.permute(0, 2, 1) != 0),
                "keeps_half": abs(kept.float().mean().item() - 0.5) < 0.04,
                "neighbours_independent": [
                    abs((kept == kept.roll(1, d)).float().mean().item() - 0.5) < 0.04
                    for d in range(3)
                ],
            }
        )
    return facts, torch.equal(*masks)


def random_shuffle_keeps_every_row(compile, device):
    """Indexing a matrix by a random permutation made in the graph returns each row once."""
    rows = torch.arange(60.0, device=device).view(12, 5)
    out = compile(lambda t: t[torch.randperm(len(t), device=t.device)])(rows)
    return out[out[:, 0].argsort()]


def autograd_function_keeps_its_own_backward(compile, device):
    """A custom Function with a straight-through backward gives that gradient, not the derivative of
    its forward."""

    class RoundedProduct(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return (a * b).round()

        @staticmethod
        def backward(ctx, grad):
            a, b = ctx.saved_tensors
            return grad * b, -3 * grad * a.abs()

    x = torch.randn(5, 6, device=device, requires_grad=True)
    out = compile(lambda t: RoundedProduct.apply(t, t * 4).sin())(x)
    out.backward(torch.randn(5, 6, device=device))
    return out.detach(), x.grad


def batch_norm_buffers_update_once_per_forward(compile, device):
    """BatchNorm followed by a crop gives eager's outputs, gradients and running statistics in train
    and eval."""
    net = nn.Sequential(nn.Conv2d(2, 20, 2, bias=False), nn.BatchNorm2d(20, momentum=0.3)).to(
        device, torch.float64
    )
    f = compile(lambda x: F.pad(net(x).flatten(1), (0, -130)))
    results = []
    for _ in range(2):
        out = f(torch.randn(4, 2, 4, 4, device=device, dtype=torch.float64) + 1)
        out.sin().mean().backward()
        results.append((out.detach(), [b.clone() for b in net.buffers()]))
    net.eval()
    with torch.no_grad():
        evaluated = f(torch.randn(4, 2, 4, 4, device=device, dtype=torch.float64))
    return results, evaluated, [p.grad for p in net.parameters()], list(net.buffers())


def tied_weights_accumulate_over_micro_batches(compile, device):
    """A table used as embedding and output head sums both gradients over several backward calls."""
    embed = nn.Embedding(13, 8, padding_idx=0).to(device)
    head = nn.Linear(8, 13, bias=False).to(device)
    head.weight = embed.weight
    f = compile(lambda ids, labels: F.cross_entropy(head(embed(ids).tanh()), labels))
    losses = []
    for _ in range(3):
        labels = torch.randint(0, 13, (20,), device=device)
        labels[::4] = -100
        loss = f(torch.randint(0, 13, (20,), device=device), labels)
        loss.backward()
        losses.append(loss.detach())
    return losses, embed.weight.grad


def compiled_adamw_follows_learning_rate_schedule(compile, device):
    """A compiled optimizer step uses the current value of a learning-rate tensor on every step."""
    params = [nn.Parameter(torch.randn(s, device=device)) for s in ((5, 4), (4,))]
    rate = torch.tensor(0.1)
    optimizer = torch.optim.AdamW(params, lr=rate, weight_decay=0.1)
    step = compile(lambda: optimizer.step())
    history = []
    for value in (0.1, 0.03, 0.0, 0.2):
        optimizer.param_groups[0]["lr"].fill_(value)
        for p in params:
            p.grad = torch.randn_like(p)
        step()
        history.append([p.detach().clone() for p in params])
    return history


def autograd_function_updates_buffer_in_backward(compile, device):
    """A statistic written by a custom Function's backward changes during backward, not during
    forward."""

    class TrackPeak(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, peak):
            ctx.save_for_backward(peak)
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            ctx.saved_tensors[0].copy_(grad.abs().amax(0))
            return grad, None

    x = torch.randn(4, 5, device=device, requires_grad=True)
    peak = torch.zeros(5, device=device)
    loss = compile(lambda t, p: TrackPeak.apply(t, p).sin().sum())(x, peak)
    after_forward = peak.clone()
    loss.backward()
    return after_forward, peak, x.grad


def reversed_gradient_survives_beside_its_source(compile, device):
    """A returned view keeps the derivative of the function that made it."""

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    def fn(x):
        features = x.sin()
        return Reverse.apply(features), features, Reverse.apply(x)[1:]

    x = torch.randn(4, device=device, requires_grad=True)
    adversarial, features, tail = compile(fn)(x)
    (3 * adversarial.sum() + features.sum() + tail.sum()).backward()
    return x.grad, adversarial.data_ptr() == features.data_ptr(), tail.data_ptr() - x.data_ptr()
