"""Traces torch's recurrent layers and packed sequences as the calls in `_ops/recurrent.py`.

The functions for packed sequences branch on sizes that come from data, so Dynamo gets versions that
leave those checks to the operators.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.exc import unimplemented
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from hotpass._capture.tracer.calls import add_call
from hotpass._ops import recurrent
from hotpass._runtime.overlaps import storage_of

_KERNELS = {getattr(torch, name): name for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")}
_FORWARDS = tuple(kind.forward.__code__ for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN))
_PACK, _PAD = rnn.pack_padded_sequence, rnn.pad_packed_sequence


def allow_layers(original: Callable[..., Any], builder: Any, module: Any) -> Any:
    """Dynamo breaks the graph at a recurrent layer by default."""
    if not isinstance(module, torch.nn.RNNBase):
        return original(builder, module)
    with config.patch(allow_rnn=True):
        return original(builder, module)


def call_torch(original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value in _KERNELS and not kwargs:
        return add_call(tx, recurrent.recurrent, args, {}, _KERNELS[function.value])
    return original(function, tx, args, kwargs)


def call_function(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    code, given = function.get_code(), [*function.self_args(), *args]
    if code in (recurrent.pack.__code__, recurrent.pad.__code__):
        return add_call(tx, function.get_function(), args, kwargs)
    if code is _PAD.__code__ and config.capture_dynamic_output_shape_ops:  # in torch 2.11
        return UserFunctionVariable(_pad).call_function(tx, args, kwargs)  # type: ignore[arg-type]
    if code is torch.nn.RNNBase.flatten_parameters.__code__:
        return _flatten(given[0].realize().value)
    is_forward = any(code is forward for forward in _FORWARDS)
    if is_forward and len(given) > 1 and given[1].python_type() is PackedSequence:
        return UserFunctionVariable(_packed_forward).call_function(tx, given, kwargs)  # type: ignore[arg-type]
    return original(function, tx, args, kwargs)


def call_skipped(
    original: Callable[..., Any], function: Any, tx: Any, args: Any, kwargs: Any
) -> Any:
    if function.value in (_PACK, _PAD) and config.capture_dynamic_output_shape_ops:
        version = UserFunctionVariable(_pack if function.value is _PACK else _pad)  # type: ignore[arg-type]
        return version.call_function(tx, args, kwargs)
    return original(function, tx, args, kwargs)


def _flatten(layer: torch.nn.RNNBase) -> Any:
    """It only moves the weights into one buffer for cuDNN, where they usually are already."""
    weights = [x for x in layer._flat_weights if x is not None and x.is_cuda]
    if len(set(map(storage_of, weights))) > 1:
        unimplemented(
            gb_type="Call of flatten_parameters",
            context=type(layer).__name__,
            explanation="It has to move the weights.",
            hints=[],
        )
    return ConstantVariable.create(None)


def _pack(
    input: torch.Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    if not isinstance(lengths, torch.Tensor):
        lengths = torch.tensor(lengths, device="cpu")
    lengths, order, inverse = lengths.long(), None, None
    if not enforce_sorted:
        lengths, order = lengths.sort(descending=True)
        order = order.to(input.device)
        input, inverse = input.index_select(0 if batch_first else 1, order), order.argsort()
    return PackedSequence(*recurrent.pack(input, lengths, batch_first), order, inverse)


def _pad(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    rows, batch_sizes, _, inverse = sequence
    batch = None if inverse is None else inverse.size(0)
    padded, lengths = recurrent.pad(rows, batch_sizes, padding_value, total_length, batch)
    padded = padded.transpose(0, 1) if batch_first else padded
    if inverse is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, inverse), lengths[inverse.cpu()]


def _packed_forward(layer: Any, input: PackedSequence, hx: Any = None) -> Any:
    layer._update_flat_weights()
    rows, batch_sizes, order, inverse = input
    layer.check_input(rows, batch_sizes)
    count = layer.num_layers * (2 if layer.bidirectional else 1)
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size]
    is_lstm = layer.mode == "LSTM"
    if hx is None:
        batch: Any = batch_sizes[0].item() if order is None else order.size(0)
        zeros = [rows.new_zeros(count, batch, width) for width in widths]
        hx = zeros if is_lstm else zeros[0]
    else:
        for state, width in zip(hx if is_lstm else [hx], widths, strict=False):
            layer.check_hidden_size(state, (count, state.size(1), width))
        hx = layer.permute_hidden(hx, order)
    settings = layer.bias, layer.num_layers, layer.dropout, layer.training, layer.bidirectional
    kernel = getattr(torch, layer.mode.lower())
    out, *last = kernel(rows, batch_sizes, hx, layer._flat_weights, *settings)
    hidden = layer.permute_hidden(tuple(last) if is_lstm else last[0], inverse)
    return PackedSequence(out, batch_sizes, order, inverse), hidden
