"""Runs the modes of `hotpass ranks`, and prints a line for each."""

import argparse
import contextlib
import functools
import gc
import importlib
import os
import statistics
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from hotpass._commands import CommandError
from hotpass._commands.ranks_modes import HEADS, VOCABULARY, Transformer, make_mode
from hotpass._distributed.model import shardings_in
from hotpass._report.overlap import overlap_in

_PARTS, _ROWS = 2, 4  # the batches of a step, and the sequences of a batch
_MOST_PEAK_ERROR = 0.1


def check_modes(options: argparse.Namespace) -> None:
    if options.width and options.width % HEADS:
        raise CommandError(f"--width must be a multiple of {HEADS}")
    device = _join(options)
    try:
        check = _Check(options, device)
        _say(f"{dist.get_world_size()} ranks on {device.type} over {dist.get_backend()}")
        failed = [name for name in options.only if not check.passes(name)]
    finally:
        dist.destroy_process_group()
    if failed:
        raise CommandError(f"these modes failed: {', '.join(failed)}")


def _join(options: argparse.Namespace) -> torch.device:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        index = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
        torch.cuda.set_device(device := torch.device("cuda", index))
    backend = options.backend or ("nccl" if device.type == "cuda" else "gloo")
    timeout = timedelta(seconds=options.timeout)
    if options.fake:
        importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers it
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=options.fake)
    elif "RANK" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    else:
        dist.init_process_group(backend, None, timeout, 1, 0, dist.HashStore())
    return device


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


class _Check:
    def __init__(self, options: argparse.Namespace, device: torch.device) -> None:
        self._options, self._device, self._on_gpu = options, device, device.type == "cuda"
        # In a small job, what a plan sets aside for workspaces would be most of its error.
        width, length = (2048, 2048) if options.fake else (1024, 512)
        width, length = (width, length) if self._on_gpu else (64, 16)
        self._width, self._length = options.width or width, options.length or length
        self._reference = functools.cache(self._train_alone)

    def passes(self, name: str) -> bool:
        is_fake = self._options.fake
        mode = make_mode(name, self._device, self._batch(0, 0, 0), states=2 if is_fake else 1)
        gc.collect()
        held_before = torch.cuda.memory_allocated() if self._on_gpu else 0
        model = mode.distribute(self._model(mode.has_experts))
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        timing = self._train_timed(model, dist.get_rank() // mode.sharing_data)
        if is_fake:
            passed, verdict = self._compare_peak(model, held_before)
        else:
            before, after = self._reference(
                dist.get_world_size() // mode.sharing_data, mode.has_experts
            )
            found: Any = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
            error = _flat([found[key].cpu() - after[key] for key in after]).norm()
            error /= _flat([after[key] - before[key] for key in after]).norm()
            error = error.nan_to_num(torch.inf).to(self._device)
            dist.all_reduce(error, dist.ReduceOp.MAX)
            passed, verdict = error <= mode.tolerance, f"differs from one process by {error:.0e}"
        _say(f"{name:12}{'ok' if passed else 'FAILED':8}{verdict}; {timing}")
        return bool(passed)

    def _compare_peak(self, model: Any, held_before: int) -> tuple[bool, str]:
        if not self._on_gpu:
            return True, "no peak is measured on a CPU"
        measured = torch.cuda.max_memory_allocated() - held_before
        verdict = f"peak {measured / 2**20:.0f} MiB"
        for sharding in shardings_in(model):
            assert sharding.executor.schedule is not None
            planned = sharding.executor.schedule.peak_bytes
            error = planned / measured - 1
            verdict += f", planned {planned / 2**20:.0f} ({error:+.1%})"
            return abs(error) <= _MOST_PEAK_ERROR, verdict
        return True, verdict

    def _model(self, has_experts: bool) -> Transformer:
        torch.manual_seed(0)
        with self._device:
            return Transformer(self._options.layers, self._width, has_experts)

    def _batch(self, step: int, part: int, data_rank: int) -> Tensor:
        """Its length differs between steps and between ranks."""
        generator = torch.Generator().manual_seed(hash((step, part, data_rank)) % 2**32)
        shape = _ROWS, self._length - (step + data_rank) % 4
        return torch.randint(VOCABULARY, shape, generator=generator).to(self._device)

    def _optimizer(self, model: Any) -> torch.optim.Optimizer:
        """Adam would hide a gradient that is wrong by a factor, but it is what jobs plan for."""
        if self._options.fake:
            return torch.optim.AdamW(model.parameters(), foreach=shardings_in(model) != [])
        return torch.optim.SGD(model.parameters(), 0.1, 0.9, foreach=shardings_in(model) != [])

    def _step(self, model: Any, optimizer: Any, step: int, data_ranks: Sequence[int]) -> None:
        for part in range(_PARTS):
            defers = part + 1 < _PARTS and hasattr(model, "no_sync")
            with model.no_sync() if defers else contextlib.nullcontext():
                for data_rank in data_ranks:
                    loss = model(self._batch(step, part, data_rank))
                    (loss / (_PARTS * len(data_ranks))).backward()
        optimizer.step()
        optimizer.zero_grad()
        if self._on_gpu:
            torch.cuda.synchronize()

    def _train_timed(self, model: Any, data_rank: int) -> str:
        """The last step is profiled, and the first compiles."""
        optimizer, seconds = self._optimizer(model), []
        for step in range(self._options.steps - 1):
            start = time.perf_counter()
            self._step(model, optimizer, step, [data_rank])
            seconds.append(time.perf_counter() - start)
        timing = f"{1e3 * statistics.median(seconds[1:]):.1f} ms a step"
        if self._options.fake:
            return timing
        with torch.profiler.profile(acc_events=True) as profile:
            self._step(model, optimizer, len(seconds), [data_rank])
        overlap = overlap_in(profile)
        if overlap.communicating_seconds:
            hidden = 1 - overlap.exposed_seconds / overlap.communicating_seconds
            timing += f"; {hidden:.0%} of {1e3 * overlap.communicating_seconds:.1f} ms of"
            timing += " collectives overlap compute"
        return timing

    def _train_alone(self, data_ranks: int, has_experts: bool) -> tuple[Any, Any]:
        """The weights before and after eager training on the batches of all ranks."""
        model = self._model(has_experts)
        before = {key: value.to("cpu", copy=True) for key, value in model.state_dict().items()}
        optimizer = self._optimizer(model)
        for step in range(self._options.steps):
            self._step(model, optimizer, step, range(data_ranks))
        return before, model.cpu().state_dict()


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])
