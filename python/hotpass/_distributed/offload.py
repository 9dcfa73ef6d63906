"""Keeps parts of the optimizer's state on the host during forward and backward."""

import itertools
import mmap
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hotpass._distributed.buckets import Bucket
from hotpass._distributed.weights import Weight

_Name = tuple[Weight, int, Any]  # a weight, the `id` of an optimizer, and a key of its state
_ALIGNMENT = 512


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
        self.buckets: list[Bucket] = []  # those whose state the schedule offloads
        self._hosts: dict[_Name, torch.Tensor] = {}
        self._transfers: dict[Bucket, tuple[list[_Transfer], Any]] = {}

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            optimizer.register_state_dict_pre_hook(lambda *_: self.reload_all())
            optimizer.register_load_state_dict_pre_hook(lambda *_: self.reload_all())

    def start_offload(self, bucket: Bucket) -> None:
        if bucket in self._transfers:  # it has been away since an earlier part of this step
            return
        if not all(self._has_host(*found) for found in self._state_of(bucket)):
            self._allocate_hosts()
        transfers = [
            _Transfer(state, name[-1], self._hosts[name]) for name, state in self._state_of(bucket)
        ]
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

    def _state_of(self, bucket: Bucket) -> Iterator[tuple[_Name, dict[Any, Any]]]:
        for optimizer in self._optimizers:
            for weight in bucket.trained:
                state = optimizer.state.get(weight.shard, {})
                for key, value in state.items():
                    if isinstance(value, DTensor):
                        yield (weight, id(optimizer), key), state

    def _has_host(self, name: _Name, state: dict[Any, Any]) -> bool:
        host, local = self._hosts.get(name), state[name[-1]]._local_tensor
        return host is not None and (host.shape, host.dtype) == (local.shape, local.dtype)

    def _allocate_hosts(self) -> None:
        """Cuts one buffer into a place for each tensor that has none."""
        missing = {
            name: state[name[-1]]._local_tensor
            for bucket in self.buckets
            for name, state in self._state_of(bucket)
            if not self._has_host(name, state)
        }
        sizes = (-(-local.nbytes // _ALIGNMENT) * _ALIGNMENT for local in missing.values())
        *starts, total = itertools.accumulate(sizes, initial=0)
        buffer = torch.frombuffer(mmap.mmap(-1, total + 1, mmap.MAP_PRIVATE), dtype=torch.uint8)
        if self._device.type == "cuda":
            self._pin(buffer)
        for (name, local), start in zip(missing.items(), starts, strict=True):
            place = buffer[start : start + local.nbytes]
            self._hosts[name] = place.view(local.dtype).view(local.shape)

    def _pin(self, buffer: torch.Tensor) -> None:
        """Torch's allocator of pinned memory would round its size up to a power of two."""
        runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]
        with torch.cuda.device(self._device):
            torch.cuda.check_error(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0))
        unpin = weakref.finalize(self, lambda: runtime.cudaHostUnregister(buffer.data_ptr()))
        unpin.atexit = False

    def _copy(self, pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Copies after all that the current stream has been given. Gives an event for the end."""
        if self._stream is not None:
            self._stream.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return None if self._stream is None else self._stream.record_event()
