"""Times one entry of the race: one contestant on one workload, in a process of its own."""

import argparse
import collections
import re
import runpy
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from contestants import CONTESTANTS
from field import field
from gradients import gradient_error, gradients_of, gradients_of_step
from workloads import workloads

KERNEL_KINDS = {
    # cuDNN's backward has a pass before its main kernel and others after it, as ours has.
    "attention": r"flash|fmha|sdpa|tem_fused.*flex|compute_dot_do_o|convert_dq",
    "matmul": r"nvjet|gemm|cutlass|cublas|xmma|triton_tem|splitk|wgrad|dgrad|fprop"
    r"|conv(?!ert|olution_)",
    "optimizer": r"multi_tensor|triton_for_|hotpass_.*(lerp|addcdiv)",
    "other": r"",
}
SETTLING_STEPS, SETTLING_SECONDS = 15, 0.3


def kernel_microseconds(events: Iterable[Any]) -> Iterator[tuple[str, float]]:
    """Each kernel's name and time. One that starts early, and waits for the kernel before it,
    counts from the end of that one."""
    gpu = torch.autograd.DeviceType.CUDA
    on_gpu = (e for e in events if e.device_type == gpu and not e.is_user_annotation)
    reached = float("-inf")
    for start, end, name in sorted((e.time_range.start, e.time_range.end, e.name) for e in on_gpu):
        yield name, max(0.0, end - max(start, reached))
        reached = max(reached, end)


def kernel_profile(one_round: Callable[[], float], steps: int) -> dict[str, Any]:
    """GPU kernels per step, and their milliseconds by kind.

    A GPU that has had a pause runs faster than it can for long. So the profiler starts up first,
    and records only after some more rounds.
    """
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CUDA],
        schedule=torch.profiler.schedule(wait=0, warmup=1, active=1),
    ) as profile:
        seconds = 0.0
        while seconds < SETTLING_SECONDS:
            seconds += one_round()
        profile.step()
        one_round()
    kernels = list(kernel_microseconds(profile.events()))
    by_name: dict[str, float] = collections.defaultdict(float)
    for name, microseconds in kernels:
        by_name[name] += microseconds / 1e3 / steps
    result: dict[str, Any] = {f"{kind}_ms": 0.0 for kind in KERNEL_KINDS}
    for name, milliseconds in by_name.items():
        kind = next(k for k, pattern in KERNEL_KINDS.items() if re.search(pattern, name, re.I))
        result[f"{kind}_ms"] += milliseconds
    slowest = sorted(by_name.items(), key=lambda row: -row[1])[:25]
    return result | {
        "busy_ms": sum(by_name.values()),
        "kernels": len(kernels) // steps,
        "slowest": [(name[:110], round(milliseconds, 2)) for name, milliseconds in slowest],
    }


def run_entry(
    workload_name: str, contestant_name: str, args: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """Yields after each of three phases: compiling, timing, and checking the gradients."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    extra = runpy.run_path(args.file)["workloads"](device) if args.file else {}
    workload = (workloads(device) | field(device) | extra)[workload_name]
    contestant = CONTESTANTS[contestant_name]
    model, rng = workload.build(device), torch.Generator().manual_seed(1)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    steps = len(workload.lengths)
    result: dict[str, Any] = {"torch": torch.__version__}
    started = time.perf_counter()
    forward = contestant.model(model)

    @contestant.update
    def update() -> torch.Tensor:
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return norm

    def plain_step(inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        with workload.precision(device):
            loss = workload.loss(forward, inputs)
        loss.backward()
        return loss.detach(), update()

    step = contestant.step(plain_step)
    compiles_step = step is not plain_step

    def one_round(shorten: int = 0) -> float:
        return train_on(workload.batches(device, rng, shorten))

    def train_on(batches: list[Any]) -> float:
        began = time.perf_counter()
        for inputs in batches:
            loss, _ = step(inputs)
        loss.item()  # waits for the device
        return time.perf_counter() - began

    one_round()
    result["cold_s"] = time.perf_counter() - started
    print(result, flush=True)
    warm_up = [one_round(), one_round()]
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    yield {}

    # Graphs are captured again after `empty_cache`, and Hotpass then times its choices.
    warm_up += [one_round() for _ in range(max(2, SETTLING_STEPS // steps))]
    times: list[float] = []
    while len(times) < 5 or sum(times) < args.seconds:
        times.append(one_round())
    result["step_ms"] = 1e3 * statistics.median(times) / steps
    result["cold_s"] += max(0.0, sum(warm_up) - len(warm_up) * statistics.median(times))
    if device == "cuda":
        result["peak_gib"] = torch.cuda.max_memory_reserved() / 2**30  # counts CUDA graph pools too
        result["device"] = torch.cuda.get_device_name()
    if steps > 1 and not args.no_new:
        result["new_ms"] = 1e3 * one_round(shorten=2) / steps
    if device == "cuda":
        batches = workload.batches(device, rng, 0)  # Making them may run kernels too.
        result.update(kernel_profile(lambda: train_on(batches), steps))
        result["idle_pct"] = 100 * max(0.0, 1 - result["busy_ms"] / result["step_ms"])
    if contestant_name in ("hotpass", "hotpass-step"):
        import hotpass

        result["explain"] = str(hotpass.explain(step if compiles_step else model))
    if device == "cuda":
        torch.cuda.empty_cache()
    yield result

    result = {}
    if args.check or contestant_name.startswith("hotpass"):
        inputs = workload.batches(device, rng, shorten=3 if steps > 1 else 0)[-1]
        model.train(not workload.dropout)
        if compiles_step:
            got = gradients_of_step(step, optimizer, inputs)
        else:
            got = gradients_of(workload, model, forward, inputs, device)
        optimizer.state.clear()
        result["grad_err"] = gradient_error(got, workload, model, inputs, device)
        if result["grad_err"] > 3 and not contestant.float8:
            result["error"] = "its gradients differ from eager's"
    yield result
