"""Small programs, each of a kind that tensor compilers get wrong. Eager gives the right value."""

import pytest
import torch
import torch.nn as nn
import torch.nn.functional as F


def bit_view_is_read_before_input_is_overwritten(compile, device):
    """A value computed from a dtype view of an input sees the input as it was before a later
    write."""

    def fn(words):
        halves = words.view(torch.int16) + 3
        halves.mul_(2)
        words[1:3] = -1
        return halves.view(torch.int32)

    words = torch.randint(0, 5000, (5, 8), dtype=torch.int32, device=device)
    return compile(fn)(words), words


def queue_shift_in_place_keeps_every_row(compile, device):
    """Shifting a buffer onto itself through a clone moves every row once."""

    def age(queue):
        queue[2:].copy_(queue[:-2].clone())

    f = compile(age)
    queue = torch.randn(512, 520, device=device)
    for _ in range(2):
        f(queue)
        queue[:2].normal_()
    return queue


def identity_arithmetic_returns_new_storage(compile, device):
    """Scaling by one or adding zero gives a new tensor, so editing the result leaves the input
    alone."""
    f = compile(lambda a, b: (a * 1.0, b + 0))
    a, b = torch.randn(7, device=device), torch.randn(3, 4, device=device)
    scaled, shifted = f(a, b)
    shared = [scaled.data_ptr() == a.data_ptr(), shifted.data_ptr() == b.data_ptr()]
    scaled.zero_()
    shifted.zero_()
    return {"shared": shared, "inputs": (a, b)}


def overwriting_a_saved_input_makes_backward_raise(compile, device):
    """Refilling a batch buffer between forward and backward is refused instead of giving wrong
    gradients."""
    layer = nn.Linear(6, 4).to(device)
    f = compile(lambda batch: layer(batch).tanh().sum())
    batch = torch.randn(2, 5, 6, device=device)
    f(batch).backward()
    good = layer.weight.grad.clone()
    loss = f(batch)
    batch.normal_()
    try:
        loss.backward()
        raised = None
    except RuntimeError as e:
        raised = type(e).__name__
    return {"grad": good, "raised": raised}


def matmul_reads_operand_before_write_through_view(compile, device):
    """A product computed before its operand is edited through a view uses the unedited operand."""

    def fn(tokens, proj):
        out = torch.matmul(tokens, proj)
        tokens.expand(1, -1, -1)[0, 2] = -5.0
        return out

    tokens = torch.randn(1, 3, 6, device=device)
    return compile(fn)(tokens, torch.randn(1, 6, 6, device=device)), tokens


def two_slice_writes_into_input_carry_gradients(compile, device):
    """Filling two slices of an input buffer from differentiable tensors updates it and routes both
    gradients."""

    def fn(buffer, left, right):
        buffer[..., :5] = left * 2
        buffer[..., 5:] = right.sin()

    buffer = torch.zeros(2, 3, 8, device=device)
    left = torch.randn(2, 3, 5, device=device, requires_grad=True)
    right = torch.randn(2, 3, 3, device=device, requires_grad=True)
    compile(fn)(buffer, left, right)
    buffer.backward(torch.randn(2, 3, 8, device=device))
    return buffer.detach(), left.grad, right.grad


def as_strided_sees_eager_layout_of_intermediate(compile, device):
    """as_strided on an intermediate reads storage laid out as in eager, including parts a slice
    skips."""

    def fn(image, seed):
        rolled = image.roll(1, 2).as_strided((6, 7), (9, 2), 3)
        tiled = seed.repeat(4, 4)
        return rolled + 1, tiled[:, ::2].as_strided((4, 4), (4, 1)) + 1

    image = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    return compile(fn)(image, torch.randn(1, 1, device=device))


def outputs_keep_eager_strides(compile, device):
    """Results of channels-last and transposed inputs have eager's strides, size-1 axes included."""

    def fn(image, matrix):
        return (
            F.silu(image),
            matrix.exp(),
            matrix.contiguous(),
            matrix.contiguous().cos().view(7, 1, 5),
        )

    image = torch.randn(2, 6, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    outs = compile(fn)(image, torch.randn(5, 7, device=device).t())
    return {"values": outs, "strides": [o.stride() for o in outs]}


def channels_last_decoder_trains(compile, device):
    """Channels-last transposed convolutions give eager's output, gradients and gradient strides."""
    net = nn.Sequential(
        nn.ConvTranspose2d(8, 6, 3, 2), nn.Tanh(), nn.ConvTranspose2d(6, 3, 4, 2, 1)
    )
    net = net.to(device, torch.float64).to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, 3, 4, device=device, dtype=torch.float64)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    out = compile(net)(x)
    grads = torch.autograd.grad(out.square().mean(), [x, *net.parameters()])
    return out.detach(), out.stride(), grads, grads[0].stride()


def same_graph_serves_inputs_at_any_storage_offset(compile, device):
    """Windows of one flat buffer, aligned or not, are read, written and viewed at their own
    offsets."""

    def fn(window):
        window[:4].mul_(2)
        return window[8:24], window.view(4, 8).sum(1)

    f = compile(fn)
    flat = torch.randn(200, device=device)
    results = []
    for start in (0, 33, 70, 128):
        view, sums = f(flat[start : start + 32])
        results.append((view.clone(), view.storage_offset(), sums))
    return results, flat


def indexed_update_of_broadcast_tensor_touches_only_chosen_rows(compile, device):
    """Out-of-place index updates of an expanded tensor do not leak through its shared row."""

    def fn(row, where, values):
        added = row.cos().expand(5, -1).index_add(0, where, values)
        placed = row.sin().expand(5, -1).index_put((where,), values)
        return added, placed

    where = torch.tensor([3, 1], device=device)
    return compile(fn)(torch.randn(1, 6, device=device), where, torch.randn(2, 6, device=device))


def arg_reductions_report_logical_positions(compile, device):
    """argmax and max indices count in logical order whatever the memory order of their operands."""

    def fn(wide, a, b):
        return (wide.t() * 3).argmax(), wide.t().contiguous().argmin(), (a - b).max(1).indices

    wide = torch.rand(5, 9, device=device)
    wide[1, 6], wide[3, 2] = 4.0, -4.0
    return compile(fn)(
        wide, torch.randn(16, 16, device=device).t(), torch.randn(16, 16, device=device)
    )


def narrow_integers_wrap_between_fused_ops(compile, device):
    """8-bit sums and products wrap before a later widening cast or comparison."""

    def fn(u, s):
        return (u + u).float(), (u - 200) > 100, (s * s).long(), (-u).int()

    u = torch.randint(0, 256, (70,), dtype=torch.uint8, device=device)
    s = torch.randint(-128, 128, (70,), dtype=torch.int8, device=device)
    return compile(fn)(u, s)


def result_dtypes_follow_eager_promotion(compile, device):
    """Mixed-dtype operands, 0-d operands and byte masks give eager's result dtype."""

    def fn(half, single, byte, zero_d):
        return {
            "half_by_0d": half * zero_d,
            "half_by_single": half * single,
            "byte_true_divide": byte / 2,
            "byte_clamp_float": byte.clamp(min=0.5),
            "byte_sum": byte.sum(0),
            "byte_any": byte.any(1),
            "ldexp": torch.ldexp(half, single),
        }

    half = torch.randn(4, 5, device=device).half()
    single = torch.randint(-2, 3, (4, 5), device=device).float()
    byte = torch.randint(0, 3, (4, 5), dtype=torch.uint8, device=device)
    return compile(fn)(half, single, byte, torch.tensor(1.5, dtype=torch.float64, device=device))


def explicit_downcast_rounds_and_overflows(compile, device):
    """A cast to 16 bits and back, written by the user, really rounds and really overflows."""

    def fn(master, large):
        residual = master - master.bfloat16().float()
        return residual * 256, large.half().float().isinf()

    large = torch.tensor([1.0, 6.5e4, 6.6e4, -1e6] * 9, device=device)
    return compile(fn)(torch.randn(36, device=device), large)


def bf16_value_equals_its_own_maximum(compile, device):
    """A bf16 intermediate has one value for all its readers, so each row matches its own
    maximum."""

    def fn(logits):
        tempered = logits * 0.3
        peak = tempered.amax(-1, keepdim=True)
        return peak, (tempered == peak).any(-1)

    x = torch.randn(12, 200, device=device).bfloat16().requires_grad_()
    peak, found = compile(fn)(x)
    peak.sum().backward()
    return found, x.grad.isfinite().all(), x.grad.float().sum(-1).bfloat16()


def arg_reductions_pick_first_tie_and_first_nan(compile, device):
    """argmax and argmin choose the first of equal extremes, and the first NaN when there is one."""
    x = torch.randint(0, 3, (5, 131), device=device).float()
    x[1, 77] = x[1, 130] = x[2, 130] = float("nan")
    x[3] = float("-inf")
    x[4] = float("inf")
    return compile(lambda t: (t.argmax(1), t.argmin(1), t.argmax(0)))(x)


def nan_survives_min_max_and_clamp(compile, device):
    """NaN in either operand passes through elementwise and reducing min, max, clamp and relu."""

    def fn(a, b):
        return (
            a.maximum(b),
            a.minimum(b),
            a.clamp(-0.5, 0.5),
            a.clamp(min=b),
            a.relu(),
            a.amax(1),
            b.amin(0),
        )

    a, b = torch.randn(3, 37, device=device), torch.randn(3, 37, device=device)
    a[0, 2] = a[2, 36] = b[1, 5] = b[1, 35] = float("nan")
    return compile(fn)(a, b)


def softmax_of_huge_scaled_scores_is_finite(compile, device):
    """Softmax of very large scaled scores is a finite one-hot row."""
    f = compile(
        lambda scores, gain: ((scores * gain).softmax(-1), (scores * 3e13).log_softmax(-1).exp())
    )
    return f(torch.randn(6, 19, device=device), torch.tensor([-7e13], device=device))


def integer_division_rounds_as_eager_on_negatives(compile, device):
    """Floor and truncating division and both remainders keep their sign rules for data and for
    positions."""

    def fn(a, b):
        offset = torch.arange(a.numel(), device=a.device) - 17
        from_data = a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")
        return from_data, (offset // 4, offset % 5, offset % -3, offset // -6, a[offset % 7])

    a = torch.arange(-18, 18, device=device)
    return compile(fn)(a, torch.tensor([5, -5, 3, -2], device=device).repeat(9))


def float_floor_division_does_not_round_up(compile, device):
    """A float quotient just under a whole number floors to the number below."""
    values = torch.arange(1, 41, device=device).float()
    return compile(lambda v, width: v // width)(values, torch.full((40,), 0.2, device=device))


def integer_remainder_by_zero_does_not_kill_process(compile, device):
    """A zero integer divisor raises where eager raises and never ends the process."""
    f = compile(lambda a, b: a % b + 1)
    a = torch.arange(5, device=device)
    good = f(a, torch.full_like(a, 3))
    try:
        f(a, torch.zeros_like(a))
        raised = False
    except (RuntimeError, ZeroDivisionError):
        raised = True
    return good, raised


def computed_negative_index_wraps(compile, device):
    """An index that becomes negative inside the graph counts from the end, forward and backward."""
    table = torch.randn(9, 4, device=device, requires_grad=True)
    out = compile(lambda t, pos: t[pos - 3].exp())(
        table, torch.tensor([0, 1, 2, 3, 11, 0], device=device)
    )
    out.sum().backward()
    return out.detach(), table.grad


def invalid_token_id_is_refused(compile, device):
    """Embedding lookups refuse negative ids and ids past the table instead of reading some row."""
    table = torch.randn(10, 4, device=device)
    f = compile(lambda ids: F.embedding(ids, table) * 2)
    result = {"valid": f(torch.tensor([0, 9, 4], device=device))}
    for bad in (-1, 10):
        try:
            f(torch.tensor([0, bad, 4], device=device)).cpu()
            result[bad] = "returned"
        except (IndexError, RuntimeError):
            result[bad] = "raised"
    return result


def duplicate_indices_apply_once_or_accumulate(compile, device):
    """With repeated indices, augmented assignment applies once while accumulating writes sum every
    entry."""

    def fn(single, bins, where, weights):
        single[[0, 0, 0]] *= 3
        bins.index_put_((where,), weights, accumulate=True)

    single = torch.randn(1, 5, device=device)
    bins = torch.zeros(4, dtype=torch.float64, device=device)
    where = torch.randint(0, 4, (67,), device=device)
    compile(fn)(single, bins, where, torch.randn(67, dtype=torch.float64, device=device))
    return single, bins


def empty_tensors_concatenate_reduce_and_differentiate(compile, device):
    """A rank-1 empty placeholder is skipped by cat, and an empty batch reduces and back-
    propagates."""

    def fn(placeholder, fresh, weight):
        joined = torch.cat((placeholder, fresh), -2)
        hidden = joined @ weight
        return joined, hidden.sum(), hidden.mean(1)

    weight = torch.randn(4, 3, device=device, requires_grad=True)
    joined, total, mean = compile(fn)(
        torch.empty(0, device=device), torch.empty(2, 0, 4, device=device), weight
    )
    total.backward()
    return joined, total.detach(), mean.detach(), weight.grad


def zero_dim_tensors_accept_dim_arguments(compile, device):
    """Ops that take a dim work on 0-d inputs and on 0-d constants made in the graph."""

    def fn(s):
        constant = torch.full((), 2.0, device=s.device).cumsum(-1)
        return s.flip(-1) * constant + s.softmax(0) + s.sum(0) + s.amax(-1)

    s = torch.randn((), device=device, requires_grad=True)
    out = compile(fn)(s)
    out.backward()
    return out.detach(), s.grad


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


def masked_rows_train_for_any_count(compile, device):
    """Boolean selection, write-back and nonzero work in one graph whether some, one or no rows are
    chosen."""

    def fn(x, keep):
        chosen = x[keep]
        out = x.clone()
        out[keep] = chosen.tanh() * 2
        return out.square().sum() + chosen.sum(), keep.nonzero() + 1

    results = []
    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        f = compile(fn)
        for count in (5, 1, 0, 9):
            x = torch.randn(9, 4, device=device, requires_grad=True)
            loss, where = f(x, torch.randperm(9, device=device) < count)
            loss.backward()
            results.append((loss.detach(), where, x.grad))
    return results


def cumsum_honours_dtype_and_leading_pad(compile, device):
    """Running sums return the requested dtype, and offsets padded in front start at zero."""

    def fn(valid):
        columns = torch.ones(2, 9, dtype=torch.bool, device=valid.device).cumsum(
            1, dtype=torch.float32
        )
        offsets = F.pad(valid.sum(1).cumsum(0), (1, 0))
        return columns, offsets, valid[:, :50].cumsum(1)

    return compile(fn)(torch.rand(1, 20000, device=device) < 0.8)


def variance_survives_large_mean(compile, device):
    """Variance of unit noise on a large offset is within one percent of the float64 answer."""
    f = compile(lambda short, long: (short.var(1), long.var(1), long.std(0)))
    short, long = (
        torch.randn(4, 24, device=device) + 5000,
        torch.randn(16, 6000, device=device) + 5000,
    )
    exact = short.double().var(1), long.double().var(1), long.double().std(0)
    return [
        bool(((got - want).abs() < 0.01 * want).all())
        for got, want in zip(f(short, long), exact, strict=True)
    ]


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


def custom_op_write_to_constant_buffer_is_seen(compile, device):
    """Readers of a freshly filled buffer see what a mutating custom op then wrote into it."""

    @torch.library.custom_op("case_constant_buffer::accumulate", mutates_args=["total"])
    def accumulate(total: torch.Tensor, part: torch.Tensor) -> None:
        total.add_(part)

    def fn(part):
        first, second = torch.zeros_like(part), torch.zeros_like(part)
        accumulate(first, part)
        accumulate(second, part.cos())
        return first * first + second

    return compile(fn)(torch.randn(4, 7, device=device))


def custom_op_mutates_two_views_of_one_buffer(compile, device):
    """A custom op that writes two inputs cut from one buffer updates both, and later ops see it."""

    @torch.library.custom_op("case_two_views::decay", mutates_args=["fast", "slow"])
    def decay(fast: torch.Tensor, slow: torch.Tensor) -> None:
        fast.mul_(0.5)
        slow.mul_(0.9)

    @torch.library.custom_op("case_two_views::gap", mutates_args=["into"])
    def gap(a: torch.Tensor, b: torch.Tensor, into: torch.Tensor) -> None:
        into.copy_(a - b)

    def fn(fast, slow, report):
        decay(fast, slow)
        gap(fast[1], slow[1], report)

    state, report = torch.randn(3, 2, 4, device=device), torch.zeros(4, device=device)
    compile(fn)(state[1], state[2], report)
    return state, report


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


def earlier_outputs_and_activations_survive_later_calls(compile, device):
    """Several forwards may be pending at once without their outputs or saved activations being
    reused."""
    net = nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 3), nn.Sigmoid()).to(device)
    f = compile(net)
    outs = [f(torch.randn(4, 6, device=device)) for _ in range(4)]
    grads = [
        torch.autograd.grad(outs[i].square().sum(), list(net.parameters())) for i in (1, 3, 0, 2)
    ]
    return [o.detach() for o in outs], grads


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


def scheduled_python_float_is_never_stale(compile, device):
    """A Python float that changes each call is current in clamp bounds and in their gradient."""
    f = compile(lambda x, bound: (x * bound).clamp(-bound, bound).square())
    results = []
    for bound in (2.0, 0.25, 0.75, 1.5):
        x = (torch.randn(30, device=device) * 2).requires_grad_()
        out = f(x, bound)
        out.sum().backward()
        results.append((out.detach(), x.grad))
    return results


def hand_written_attention_keeps_its_scale_and_axes(compile, device):
    """Attention-like code with an unusual scale or key permutation computes what was written."""

    def fn(q, k, v, bias):
        heads = [t.permute(0, 2, 1, 3) for t in (q, k, v)]
        scaled = ((heads[0] @ heads[1].transpose(-2, -1)).div(0.6) + bias).softmax(-1) @ heads[2]
        key_permuted = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1)).mul(0.4).softmax(
            -1
        ) @ v.transpose(1, 2)
        return {"scaled": scaled, "key_permuted": key_permuted}

    q, k, v = (torch.randn(2, 6, 6, 8, device=device) for _ in range(3))
    return compile(fn)(q, k, v, torch.randn(1, 1, 6, 6, device=device))


def overhanging_pool_window_gets_its_true_share(compile, device):
    """Average pooling with ceil_mode divides edge gradients by the clipped window size."""
    x = torch.randn(2, 3, 7, 10, device=device, requires_grad=True)
    out = compile(nn.AvgPool2d(4, 4, ceil_mode=True))(x)
    out.backward(torch.randn(out.shape, device=device))
    return out.detach(), x.grad


def bf16_gather_gradient_sums_duplicates(compile, device):
    """The backward of a bf16 gather adds the contributions of repeated indices."""
    table = torch.randn(3, 6, device=device).bfloat16().requires_grad_()
    picks = torch.randint(0, 6, (3, 40), device=device)
    out = compile(lambda t, i: t.gather(1, i) * 2)(table, picks)
    out.backward(torch.randint(-2, 3, (3, 40), device=device).bfloat16())
    return out.detach(), table.grad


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


def inputs_may_overlap_otherwise_at_each_call(compile, device):
    """A write into one input shows in another wherever the two share memory this time."""

    def fn(a, b):
        a.add_(1)
        doubled = b * 2
        b.mul_(3)
        return doubled + a

    results = []
    for starts in ([(0, 6), (0, 2), (3, 3)], [(0, 2), (1, 2), (6, 0)]):
        torch._dynamo.reset()
        f = compile(fn)
        for first, second in starts:
            flat = torch.arange(12.0, device=device)
            results.append((f(flat[first : first + 6], flat[second : second + 6]), flat))
    return results


def remainder_rounds_its_python_divisor(compile, device):
    """In 16 bits, 0.3 is another number, and the remainder shows each multiple of the gap."""
    x = torch.tensor([0.3, 5.0, -7.7, 90.0], device=device).bfloat16()
    return compile(lambda x: (x % 0.3, x.fmod(0.3)))(x)


def invalid_class_is_refused_by_one_hot(compile, device):
    """A class out of range is an error, and not a row of zeros."""
    f = compile(lambda labels: F.one_hot(labels, 4) * 2)
    for bad in (4, -1):
        with pytest.raises((IndexError, RuntimeError)):
            f(torch.tensor([0, bad], device=device)).cpu()
    return f(torch.tensor([[0, 3], [1, 1]], device=device))


def invalid_data_trips_an_assertion_without_a_message(compile, device):
    """An assertion is no dead code."""

    def fn(x):
        torch._assert_async((x > 0).all())
        return x + 1

    f, x = compile(fn), torch.ones(3, device=device)
    result = f(x)
    with pytest.raises(RuntimeError):
        f(-x).cpu()
    return result


def squeeze_drops_an_axis_of_one_chosen_row(compile, device):
    """The rank after `squeeze` depends on how many rows a mask picks."""
    f = compile(lambda x, keep: x[keep.nonzero().squeeze()] * 2)
    x = torch.randn(5, 3, device=device)
    return [f(x, torch.arange(5, device=device) < count) for count in (3, 1, 0)]


def product_with_one_chosen_row(compile, device):
    """An inner size is 1 on one side, and known only at run time on the other."""
    f = compile(lambda column, x, keep: column @ x[keep], fullgraph=True)
    x = torch.randn(5, 3, device=device)
    return f(torch.randn(4, 1, device=device), x, torch.arange(5, device=device) == 2)


def changing_numbers_go_through_any_arithmetic(compile, device):
    """A cyclic schedule, and a changing float beside `alpha`."""

    def fn(x, rate, step):
        return torch.add(x * 0.9 ** (step % 3), rate % 0.3, alpha=2).clamp(max=rate).sin()

    f, x = compile(fn), torch.randn(7, device=device, requires_grad=True)
    outputs = [f(x, 0.1 + step / 7, step) for step in range(2, 7)]
    return outputs, [torch.autograd.grad(y.sum(), x) for y in outputs]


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


def variance_of_one_chosen_row_is_nan(compile, device):
    """Its derivative divides by a count that is zero, and that is no error."""
    f = compile(lambda x, keep: x[keep].var(0), fullgraph=True)
    x = torch.randn(5, 3, device=device, requires_grad=True)
    outputs = [f(x, torch.arange(5, device=device) < count) for count in (3, 1)]
    return outputs, [torch.autograd.grad(y.sum(), x) for y in outputs]


def rows_written_through_a_mask_get_their_gradients(compile, device):
    """Only backward has a size that depends on data."""

    def fn(text, is_image, patches):
        merged = text * 2
        merged[is_image] = patches.sin()
        return merged

    f, results = compile(fn), []
    for count in (3, 2, 0):
        text, patches = (torch.randn(n, 4, device=device, requires_grad=True) for n in (6, count))
        merged = f(text, torch.arange(6, device=device) < count, patches)
        results.append(torch.autograd.grad(merged.square().sum(), (text, patches)))
    return results


def angle_of_negative_zero_follows_this_torch(compile, device):
    """It is 0 in torch 2.11 and pi in 2.16, so `angle` has no rule."""
    x = torch.tensor([-0.0, 0.0, -2.0, float("nan")], device=device)
    return compile(lambda x: x.angle() + 1)(x)


def write_into_windows_keeps_the_elements_outside_them(compile, device):
    """Windows leave a tail, and gaps where their step is longer than they are."""

    def fn(x, weight):
        x.unfold(0, 2, 3).add_(1)
        y = x * weight
        y.t()[1:].unfold(dimension=-1, size=2, step=2)[0].mul_(3)
        return y

    f, results = compile(fn), []
    for rows in (7, 9):
        x = torch.randn(rows, 4, device=device)
        weight = torch.randn(4, device=device, requires_grad=True)
        y = f(x, weight)
        results.append((x, y, torch.autograd.grad(y.square().sum(), weight)))
    return results
