"""LSTMs, GRUs and plain RNNs as one call each, and the packing of their sequences.

Torch would trace a loop over time, for one length only. Here the graph calls the kernel that eager
calls, cuDNN's on a GPU. That call runs under autograd, and a token takes its record to backward.
"""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _disable_current_modes

_library = torch.library.Library("hotpass", "FRAGMENT")
_library.define(
    "recurrent(str kind, Tensor[] tensors, Tensor? batch_sizes, bool[] trained, bool has_biases,"
    " int layers, float dropout, bool training, bool bidirectional, ScalarType? autocast)"
    " -> Tensor[]",
    tags=(torch.Tag.nondeterministic_seeded,),
)
_library.define(
    "recurrent_backward(Tensor token, Tensor[] tangents, Tensor[] tensors, bool[] trained)"
    " -> Tensor[]"
)
_library.define(
    "pack_positions(Tensor lengths, SymInt[] sizes, bool batch_first) -> (Tensor, Tensor)"
)
_library.define(
    "pad_positions(Tensor batch_sizes, SymInt rows, SymInt? length, SymInt? batch)"
    " -> (Tensor, Tensor)"
)
_operators = torch.ops.hotpass
_TOKEN = torch.uint16  # the IR has no tensor type for it, so the core never copies one


def recurrent(kind: str, *args: Any) -> tuple[torch.Tensor, ...]:
    """Is `torch.lstm`, or another of its kind, with either of its two lists of arguments."""
    if type(args[0]) not in (FakeTensor, FunctionalTensor):
        return getattr(torch, kind)(*args)  # type: ignore[no-any-return]
    if isinstance(args[3], bool):
        x, state, weights, *settings, batch_first = args
        batch_sizes = None
    else:
        x, batch_sizes, state, weights, *settings = args
        batch_first = False
    device = x.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    tensors = [x.transpose(0, 1) if batch_first else x, *(state if kind == "lstm" else [state])]
    tensors += weights
    trained = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
    out, *last = _Recurrent.apply(kind, batch_sizes, trained, (*settings, autocast), *tensors)
    return (out.transpose(0, 1) if batch_first else out, *last)


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kind: str, batch_sizes: Any, trained: list[bool], settings: Any, *tensors: Any
    ) -> tuple[torch.Tensor, ...]:
        *results, token = _operators.recurrent(kind, tensors, batch_sizes, trained, *settings)
        ctx.save_for_backward(token, *tensors)
        ctx.trained = trained
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor) -> tuple[Any, ...]:
        token, *tensors = ctx.saved_tensors
        gradients = iter(_operators.recurrent_backward(token, tangents, tensors, ctx.trained))
        return (
            *[None] * 4,
            *(next(gradients) if is_trained else None for is_trained in ctx.trained),
        )


def _state_count(kind: str) -> int:
    return 2 if kind == "lstm" else 1


def _call_kernel(kind: str, tensors: Sequence[Any], batch_sizes: Any, *settings: Any) -> Any:
    (x, *rest), (*settings, autocast), count = tensors, settings, _state_count(kind)  # type: ignore[assignment]
    state, weights = rest[:count] if count > 1 else rest[0], rest[count:]
    with torch.autocast(x.device.type, autocast, autocast is not None):
        if batch_sizes is None:
            return getattr(torch, kind)(x, state, weights, *settings, False)
        return getattr(torch, kind)(x, batch_sizes, state, weights, *settings)


def _forward(
    kind: str, tensors: list[torch.Tensor], batch_sizes: Any, trained: list[bool], *settings: Any
) -> list[torch.Tensor]:
    if batch_sizes is not None and (given := tensors[1].size(1)) != int(batch_sizes[0]):
        raise RuntimeError(
            f"Expected a hidden state for {int(batch_sizes[0])} sequences, got {given}"
        )
    # The record shares only the weights with the program, which may reuse any buffer of its own.
    inputs = [
        (x.clone() if i <= _state_count(kind) and any(trained) else x)
        .detach()
        .requires_grad_(wants)
        for i, (x, wants) in enumerate(zip(tensors, trained, strict=True))
    ]
    with torch.enable_grad():
        results = _call_kernel(kind, inputs, batch_sizes, *settings)
    token = torch.empty(1, dtype=_TOKEN)
    token.untyped_storage().hotpass_record = inputs, results  # type: ignore[attr-defined]
    pairs = zip(results, _result_dtypes(kind, tensors, batch_sizes, settings[-1]), strict=True)
    contiguous = torch.contiguous_format
    return [
        *(x.detach().to(dtype, copy=True, memory_format=contiguous) for x, dtype in pairs),
        token,
    ]


def _backward(
    token: torch.Tensor, tangents: list[torch.Tensor], tensors: Any, trained: list[bool]
) -> list[torch.Tensor]:
    record = getattr(token.untyped_storage(), "hotpass_record", None)
    if record is None:
        raise RuntimeError("A compiled RNN cannot run under hooks that copy saved CPU tensors.")
    inputs, results = record
    wanted = [x for x in inputs if x.requires_grad]
    used = [(x, tangent) for x, tangent in zip(results, tangents, strict=True) if x.requires_grad]
    outputs, seeds = zip(*used, strict=True)
    gradients = torch.autograd.grad(
        outputs, wanted, seeds, retain_graph=True, materialize_grads=True
    )
    # The kernel may give two biases one gradient, or cut them all from one buffer.
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


def _forward_types(
    kind: str, tensors: list[torch.Tensor], batch_sizes: Any, trained: Any, *settings: Any
) -> list[torch.Tensor]:
    (x, *states), (*_, bidirectional, autocast) = tensors[: 1 + _state_count(kind)], settings
    shapes = [(*x.shape[:-1], states[0].size(2) * (1 + bidirectional)), *(s.shape for s in states)]
    pairs = zip(shapes, _result_dtypes(kind, tensors, batch_sizes, autocast), strict=True)
    return [
        *(x.new_empty(shape, dtype=dtype) for shape, dtype in pairs),
        torch.empty(1, dtype=_TOKEN),
    ]


def _backward_types(token: Any, tangents: Any, tensors: Any, trained: Any) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x, wants in zip(tensors, trained, strict=True) if wants]


class _Kernel(NamedTuple):
    """All that decides which kernel torch picks for a call, and the dtypes of its results."""

    kind: str
    dtypes: tuple[torch.dtype, ...]  # of the input, each state and the weights
    device: torch.device
    is_packed: bool
    projects: bool
    autocast: torch.dtype
    libraries: tuple[bool, bool]


def _result_dtypes(kind: str, tensors: Any, batch_sizes: Any, autocast: Any) -> list[torch.dtype]:
    count = _state_count(kind)
    if autocast is None:
        return [tensors[0].dtype] * (1 + count)
    kernel = _Kernel(
        kind,
        tuple(x.dtype for x in tensors[: 2 + count]),
        tensors[0].device,
        is_packed=batch_sizes is not None,
        projects=bool(tensors[1].size(2) != tensors[count].size(2)),
        autocast=autocast,
        libraries=(torch.backends.cudnn.enabled, bool(torch.backends.mkldnn.enabled)),
    )
    with _disable_current_modes(), no_python_dispatcher(), torch.no_grad():
        return _probe_dtypes(kernel)


@functools.cache
def _probe_dtypes(kernel: _Kernel) -> list[torch.dtype]:
    """Each kernel has its own rules under autocast, so a tiny call finds them out."""
    rows = 8 * {"lstm": 4, "gru": 3}.get(kernel.kind, 1)
    width = 4 if kernel.projects else 8
    x, *states, weight = (torch.zeros(1, dtype=d, device=kernel.device) for d in kernel.dtypes)
    tensors = [
        x.new_zeros((1, 8) if kernel.is_packed else (1, 1, 8)),
        *(state.new_zeros(1, 1, size) for state, size in zip(states, (width, 8), strict=False)),
        *map(weight.new_zeros, [(rows, 8), (rows, width), *[(width, 8)] * kernel.projects]),
    ]
    batch_sizes = torch.ones(1, dtype=torch.int64, device="cpu") if kernel.is_packed else None
    settings = False, 1, 0.0, False, False, kernel.autocast
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of weights that are not in one buffer
        return [x.dtype for x in _call_kernel(kernel.kind, tensors, batch_sizes, *settings)]


def pack(x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, Any]:
    """Is `torch._pack_padded_sequence`."""
    positions, batch_sizes = _operators.pack_positions(lengths, x.shape[:2], batch_first)
    return x.flatten(0, 1).index_select(0, positions.to(x.device)), batch_sizes


def pad(
    rows: torch.Tensor, batch_sizes: torch.Tensor, value: float, length: Any, batch: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rows as [time, batch, ...], and the lengths. A size that is not known may be None."""
    positions, lengths = _operators.pad_positions(batch_sizes, rows.size(0), length, batch)
    positions = positions.to(rows.device)
    is_padding = (positions < 0)[(..., *[None] * (rows.ndim - 1))]
    return rows[positions.clamp(min=0)].masked_fill(is_padding, value), lengths


def _pack_positions(lengths: torch.Tensor, sizes: list[int], batch_first: bool) -> Any:
    grid = torch.arange(sizes[0] * sizes[1], device="cpu").view(sizes)
    return torch._pack_padded_sequence(grid, lengths, batch_first)


def _pad_positions(batch_sizes: torch.Tensor, rows: int, length: int | None, batch: Any) -> Any:
    sequence = torch.nn.utils.rnn.PackedSequence(torch.arange(rows, device="cpu"), batch_sizes)
    return torch.nn.utils.rnn.pad_packed_sequence(sequence, padding_value=-1, total_length=length)


def _pack_types(lengths: torch.Tensor, sizes: Any, batch_first: bool) -> Any:
    context = torch.library.get_ctx()
    return tuple(lengths.new_empty(context.new_dynamic_size(min=1)) for _ in range(2))


def _pad_types(batch_sizes: torch.Tensor, rows: Any, length: Any, batch: Any) -> Any:
    length = batch_sizes.size(0) if length is None else length
    batch = torch.library.get_ctx().new_dynamic_size(min=1) if batch is None else batch
    return batch_sizes.new_empty(length, batch), batch_sizes.new_empty(batch)


for _name, _run, _types in (
    ("recurrent", _forward, _forward_types),
    ("recurrent_backward", _backward, _backward_types),
    ("pack_positions", _pack_positions, _pack_types),
    ("pad_positions", _pad_positions, _pad_types),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    # Any other kernel for autograd would turn it off for the code inside.
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"hotpass::{_name}", _types, lib=_library)
