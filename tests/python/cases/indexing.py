"""What tensor compilers get wrong about indices, and sizes that are empty or depend on data."""

import pytest
import torch
import torch.nn.functional as F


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
