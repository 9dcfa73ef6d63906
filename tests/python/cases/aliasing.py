"""What tensor compilers get wrong about views, strides and writes."""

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
