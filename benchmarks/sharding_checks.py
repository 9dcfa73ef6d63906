#!/usr/bin/env python3
"""Checks distributed training on one GPU, and fails if a check does.

    sharding_checks.py stages
    torchrun --standalone --nproc-per-node 2 sharding_checks.py stages --backend gloo
    sharding_checks.py llama --stage 2 --budget 75GiB
    sharding_checks.py llama --stage 3 --budget 50GiB --offload

stages   trains a small Llama under DDP, FSDP2, each stage and offload, and compares the losses with
         those of eager DDP. It is one rank, or as many as torchrun starts, each with lengths of its
         own. NCCL needs a GPU for each; over Gloo they can share one.
llama    takes steps of Llama 13B as one rank of 8, in torch's fake process group. Nothing is sent,
         so the numbers mean nothing, but memory and compute are those of a real rank. The measured
         peak must be within the budget, and the planned one within 10% of it.

Without a GPU both run on the CPU, where no peak is measured; pass --layers and --width.
"""

import argparse
import contextlib
import faulthandler
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers as hf
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import hotpass

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 32000
PARTS = 2  # of a step; the plan allows for gradients that accumulate
KINDS = ["ddp", "fsdp2", "stage-1", "stage-2", "stage-3", "offload", "bfloat16"]
STARTED = time.perf_counter()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"{time.perf_counter() - STARTED:5.1f} s  {text}", flush=True)


def llama(layers: int, width: int) -> nn.Module:
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=max(1, width // 128),
        intermediate_size=width * 27 // 10,
        vocab_size=VOCABULARY,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config)


def take_step(model: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor) -> torch.Tensor:
    for part in range(PARTS):
        defers = part + 1 < PARTS and hasattr(model, "no_sync")
        with model.no_sync() if defers else contextlib.nullcontext():
            loss = model(input_ids=ids, labels=ids).loss
            (loss / PARTS).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def under_fsdp2(model: Any) -> nn.Module:
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(hotpass.compile(layer), mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check_stages(options: argparse.Namespace) -> bool:
    backend = options.backend or ("nccl" if DEVICE == "cuda" else "gloo")
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    say(f"{dist.get_world_size()} on {DEVICE} over {backend}")
    rank, longest = dist.get_rank(), options.length or 1024
    torch.manual_seed(rank)
    batches = [torch.randint(500, (4, longest - 3 * step - rank)).to(DEVICE) for step in range(10)]

    def build() -> nn.Module:
        return llama(options.layers or 4, options.width or 512).to(DEVICE)

    def losses(wrap: Callable[[nn.Module], nn.Module]) -> torch.Tensor:
        model = wrap(build())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        return torch.stack([take_step(model, optimizer, ids) for ids in batches])

    def offloading(model: nn.Module) -> nn.Module:
        settings: Any = {"stage": 3, "offload": True, "max_shapes": {"input_ids": (4, longest)}}
        try:
            hotpass.shard(build(), memory_budget=1, **settings)(batches[0], labels=batches[0])
        except hotpass.BudgetError as refusal:
            return hotpass.shard(model, memory_budget=refusal.least, **settings)
        raise AssertionError("a budget of one byte was accepted")

    wrappings = {
        "ddp": lambda model: nn.parallel.DistributedDataParallel(hotpass.compile(model)),
        "fsdp2": under_fsdp2,
        **{f"stage-{n}": functools.partial(hotpass.shard, stage=n) for n in (1, 2, 3)},
        "offload": offloading,
        "bfloat16": functools.partial(hotpass.shard, stage=3, dtype=torch.bfloat16),
    }
    expected, passed = losses(nn.parallel.DistributedDataParallel), True
    say(f"In eager the loss falls from {expected[0]:.3f} to {expected[-1]:.3f}.")
    for name in options.only or KINDS:
        gap = (losses(wrappings[name]) - expected).abs().max().item()
        agrees = gap <= (0.05 if name == "bfloat16" else 1e-3)
        say(f"{name:9} differs by at most {gap:.1e}{'' if agrees else '  FAILED'}")
        passed &= agrees
    return passed


def check_llama(options: argparse.Namespace) -> bool:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    shape = (1, options.length or 2048)
    with torch.device("meta"):
        model: Any = llama(options.layers or 40, options.width or 5120)
    hotpass.shard(
        model,
        stage=options.stage,
        dtype=torch.bfloat16,
        memory_budget=options.budget,
        max_shapes={"input_ids": shape},
        offload=options.offload,
        init=model._init_weights,
    )
    say("The model is built.")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    ids = torch.randint(VOCABULARY, shape, device=DEVICE)
    for _ in range(4):
        start = time.perf_counter()
        take_step(model, optimizer, ids).item()
        say(f"A step of {PARTS} batches takes {time.perf_counter() - start:.2f} s.")

    executor = model.forward.sharding.executor
    planned, budget = executor.schedule.peak_bytes, executor.planner.options.budget
    for direction in ("forward", "backward"):
        kinds = [kind for kind, _ in getattr(executor.schedule, direction)]
        print(f"{direction}:", ", ".join(f"{kinds.count(k)} {k}" for k in dict.fromkeys(kinds)))
    print(f"Budget {budget / 2**30:.2f} GiB, planned {planned / 2**30:.2f} GiB.")
    if DEVICE == "cpu":
        return True
    measured = torch.cuda.max_memory_allocated()
    print(f"Measured {measured / 2**30:.2f} GiB; the plan is off by {planned / measured - 1:+.1%}.")
    return bool(measured <= budget and abs(planned - measured) <= 0.1 * measured)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=["stages", "llama"])
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--budget", default="70GiB")
    parser.add_argument("--offload", action="store_true")
    for size in ("--layers", "--width", "--length"):
        parser.add_argument(size, type=int)
    parser.add_argument("--only", nargs="+", choices=KINDS)
    parser.add_argument("--backend", choices=["nccl", "gloo"])
    parser.add_argument("--timeout", type=float, default=900, help="then print the stacks and fail")
    options = parser.parse_args()
    faulthandler.dump_traceback_later(options.timeout, exit=True)
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    passed = (check_stages if options.check == "stages" else check_llama)(options)
    dist.destroy_process_group()
    sys.exit(0 if passed else "A check failed.")


if __name__ == "__main__":
    main()
