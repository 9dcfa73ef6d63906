#!/usr/bin/env python3
"""Times training steps on several ranks of one machine, over a link that has been slowed down.

    distributed.py llama fsdp2-inductor hotpass-3 --rate 1 --delay 2 --layers 8
    distributed.py qwen2 deepspeed-1 hotpass-1 --rate 5

With --rate or --delay the ranks talk through link.py. The contestants take turns, round by round,
so other load on the machine falls on all of them.

step_ms     median step: forward, backward and fused AdamW. Where a workload's length changes, the
            ranks have different lengths in each step
peak_mib    the most that a rank held during those steps: torch's allocator on a GPU, and on a CPU
            resident memory beyond that before the model was built, the compiler's included
link_ms     for how long one profiled step had a collective under way
overlap     the share of that beside compute; a CPU profile does not show Inductor's own kernels
"""

import argparse
import gc
import json
import math
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import link
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from workloads import Workload, workloads

import hotpass

Step = Callable[[dict[str, torch.Tensor]], None]

CONTESTANTS = [
    *(
        f"{kind}-{compiler}"
        for kind in ("ddp", "fsdp2")
        for compiler in ("eager", "inductor", "hotpass")
    ),
    *(f"deepspeed-{stage}" for stage in (1, 2)),
    *(f"hotpass-{stage}" for stage in (1, 2, 3)),
]
COLUMNS = ["contestant", "step_ms", "peak_mib", "link_ms", "overlap"]


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def under_deepspeed(model: nn.Module, stage: int, workload: Workload) -> Step:
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or shared memory takes the place of the link
    config = {
        "train_micro_batch_size_per_gpu": workload.batch,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage},
        "bf16": {"enabled": next(model.parameters()).dtype == torch.bfloat16},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)

    def step(inputs: dict[str, torch.Tensor]) -> None:
        engine.backward(engine(**inputs).loss)
        engine.step()

    return step


def prepare(contestant: str, workload: Workload, options: argparse.Namespace) -> Step:
    model: Any = workload.build(options.device)
    kind, variant = contestant.split("-")
    blocks = max((m for m in model.modules() if isinstance(m, nn.ModuleList)), key=len)
    if kind == "deepspeed":
        return under_deepspeed(model, int(variant), workload)
    if kind == "hotpass":
        shapes = {"input_ids": (workload.batch, max(workload.lengths))}
        hotpass.shard(model, stage=int(variant), memory_budget=options.budget, max_shapes=shapes)
    elif variant != "eager":
        for part in blocks if kind == "fsdp2" else [model]:
            part.compile() if variant == "inductor" else hotpass.compile(part)
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp2":
        mesh = init_device_mesh(options.device, (options.ranks,))
        for part in (*blocks, model):
            fully_shard(part, mesh=mesh)
    optimizer = adamw(model)

    def step(inputs: dict[str, torch.Tensor]) -> None:
        with workload.precision(options.device):
            loss = model(**inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def resident_mib(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) / 1024


def profile_link(step: Callable[[], None], trace: str | None) -> dict[str, float]:
    with torch.profiler.profile(acc_events=True) as profile:
        step()
    if trace is not None and dist.get_rank() == 0:
        profile.export_chrome_trace(trace)
    overlap = json.loads(hotpass.explain(profile=profile).to_json())["overlap"]
    busy = overlap["communicating_seconds"]
    return {"link_ms": 1e3 * busy, "overlap": 1 - overlap["exposed_seconds"] / busy}


def run_rank(process: int, options: argparse.Namespace, folder: str, barrier: Any) -> None:
    number, rank = divmod(process, options.ranks)
    contestant = options.contestants[number]
    os.environ["LOCAL_RANK"] = str(rank)
    if options.namespaces:
        link.join(options.namespaces[rank])
    on_gpu = options.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(rank)
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // options.ranks))
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        f"file://{folder}/store-{number}",
        rank=rank,
        world_size=options.ranks,
    )
    workload = workloads(options.device)[options.workload]
    workload.config.num_hidden_layers = options.layers or workload.config.num_hidden_layers
    if hasattr(workload.config, "layer_types"):
        workload.config.layer_types = ["full_attention"] * workload.config.num_hidden_layers
    workload.padded = False
    batches = workload.batches(options.device, torch.Generator().manual_seed(rank))
    batches = [batches[(rank + k) % len(batches)] for k in range(len(batches))]
    before = resident_mib("VmRSS")
    step = prepare(contestant, workload, options)

    def timed_round() -> float:
        dist.barrier()
        start = time.perf_counter()
        for inputs in batches:
            step(inputs)
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / len(batches)

    def in_turn(work: Callable[[], Any]) -> Any:
        """Works while all other contestants wait."""
        for _ in range(number + 1):
            barrier.wait()
        result = work()
        for _ in range(len(options.contestants) - number):
            barrier.wait()
        return result

    for _ in range(2):
        timed_round()
    gc.collect()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    step_ms = 1e3 * statistics.median(in_turn(timed_round) for _ in range(options.rounds))
    peak = torch.cuda.max_memory_allocated() / 2**20 if on_gpu else resident_mib("VmHWM") - before
    trace = options.trace and f"{options.trace}-{contestant}.json"
    traffic = in_turn(lambda: profile_link(lambda: step(batches[0]), trace))
    result = {"step_ms": step_ms, "peak_mib": peak, **traffic}
    Path(folder, f"{process}.json").write_text(json.dumps(result))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workload", choices=list(workloads("cpu")))
    parser.add_argument("contestants", nargs="+", choices=CONTESTANTS, metavar="contestant")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--layers", type=int, help="in place of the workload's number")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rate", type=float, help="what each rank can send, in Gbit/s")
    parser.add_argument("--delay", type=float, help="added in each direction, in milliseconds")
    parser.add_argument("--budget", help="memory_budget for hotpass.shard")
    parser.add_argument("--trace", help="write Chrome traces to files that start with this")
    options = parser.parse_args()
    options.namespaces = []
    if options.rate or options.delay:
        link.gain_rights()
        options.namespaces = link.start(options.ranks, options.rate or math.inf, options.delay or 0)

    count = len(options.contestants) * options.ranks
    barrier = torch.multiprocessing.get_context("spawn").Barrier(count)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (options, folder, barrier), count)
        found = [json.loads(Path(folder, f"{k}.json").read_text()) for k in range(count)]
    print("".join(f"{column:>16}" for column in COLUMNS))
    for number, contestant in enumerate(options.contestants):
        results = found[number * options.ranks : (number + 1) * options.ranks]
        worst = results[0] | {"peak_mib": max(result["peak_mib"] for result in results)}
        cells = [
            f"{worst[c]:.{2 if c == 'overlap' else 0}f}" if c in worst else "-" for c in COLUMNS[1:]
        ]
        print("".join(f"{cell:>16}" for cell in [contestant, *cells]), flush=True)


if __name__ == "__main__":
    main()
