"""Keeps parts of the optimizer's state on the host during forward and backward."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hotpass._distributed.buckets import Bucket
from hotpass._distributed.weights import Weight


class _Transfer:
    """One tensor of state, from when it starts to leave until it is back."""

    def __init__(self, state: dict[Any, Any], key: Any, host: torch.Tensor) -> None:
        self.state, self.key, self.host = state, key, host
        self.spec = state[key]._spec


class Offload:
    """The copies run on a stream of their own, which memory is neither allocated nor freed on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._streams: Any = torch.get_device_module(device)
        self._stream = self._streams.Stream(device) if device.type != "cpu" else None
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._hosts: dict[tuple[Weight, int, Any], torch.Tensor] = {}
        self._transfers: dict[Bucket, tuple[list[_Transfer], Any]] = {}

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            optimizer.register_state_dict_pre_hook(lambda *_: self.reload_all())
            optimizer.register_load_state_dict_pre_hook(lambda *_: self.reload_all())

    def start_offload(self, bucket: Bucket) -> None:
        if bucket in self._transfers:  # it has been away since an earlier part of this step
            return
        transfers = list(self._transfers_of(bucket))
        done = self._copy(
            [(transfer.host, transfer.state[transfer.key]._local_tensor) for transfer in transfers]
        )
        self._transfers[bucket] = transfers, done

    def wait_offload(self, bucket: Bucket) -> None:
        transfers, done = self._transfers.get(bucket, ((), None))
        if done is not None:
            self._streams.current_stream(self._device).wait_event(done)
        for transfer in transfers:
            transfer.state[transfer.key] = transfer.host

    def start_reload(self, bucket: Bucket) -> None:
        """The state may be used only after `reload_all`."""
        transfers, _ = self._transfers.pop(bucket, ((), None))
        copies = []
        for transfer in transfers:
            if transfer.state.get(transfer.key) is transfer.host:
                local = torch.empty_like(transfer.host, device=self._device)
                transfer.state[transfer.key] = DTensor(local, transfer.spec, requires_grad=False)
                copies.append((local, transfer.host))
        self._copy(copies)

    def reload_all(self) -> None:
        for bucket in list(self._transfers):
            self.start_reload(bucket)
        if self._stream is not None:
            self._streams.current_stream(self._device).wait_stream(self._stream)

    def _transfers_of(self, bucket: Bucket) -> Iterator[_Transfer]:
        for optimizer in self._optimizers:
            for weight in bucket.trained:
                state = optimizer.state.get(weight.shard, {})
                for key, value in state.items():
                    if isinstance(value, DTensor):
                        host = self._host((weight, id(optimizer), key), value._local_tensor)
                        yield _Transfer(state, key, host)

    def _host(self, name: tuple[Weight, int, Any], like: torch.Tensor) -> torch.Tensor:
        host = self._hosts.get(name)
        if host is None or (host.shape, host.dtype) != (like.shape, like.dtype):
            pins = self._stream is not None
            host = self._hosts[name] = torch.empty_like(like, device="cpu", pin_memory=pins)
        return host

    def _copy(self, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Copies after all that the current stream has been given. Gives an event for the end."""
        if self._stream is not None:
            self._stream.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return None if self._stream is None else self._stream.record_event()
