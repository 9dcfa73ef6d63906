"""A workload's planned and measured peak on a GPU, in GiB, with no budget and with each one given.

planned   the peak in `hotpass.explain`, plus the optimizer's state
measured  `max_memory_allocated` over whole steps on the longest batch
"""

import argparse
import gc
import json

import torch
from workloads import Workload, workloads

import hotpass

STEPS = 4


def peaks(job: Workload, budget: str | None) -> tuple[int, int]:
    model = hotpass.compile(job.build("cuda"), memory_budget=budget)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    batches = job.batches("cuda", torch.Generator().manual_seed(1))
    inputs = max(batches, key=lambda batch: batch["input_ids"].numel())
    torch.cuda.reset_peak_memory_stats()
    for _ in range(STEPS):
        with job.precision("cuda"):
            outputs = model(**inputs)
        outputs.loss.backward()
        del outputs  # the plan counts them until here
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    measured = torch.cuda.max_memory_allocated()
    graphs = json.loads(hotpass.explain(model).to_json())["graphs"]
    state = sum(x.nbytes for entry in optimizer.state.values() for x in entry.values())
    return max(graph["memory"]["peak_bytes"] for graph in graphs) + state, measured


def main() -> None:
    jobs = workloads("cuda")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=jobs)
    parser.add_argument("budgets", nargs="*", help="such as 6GiB")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print("workload", "budget", "planned", "measured", "off by", sep="\t")
    for budget in (None, *options.budgets):
        planned, measured = peaks(jobs[options.workload], budget)
        cells = (f"{planned / 2**30:.2f}", f"{measured / 2**30:.2f}")
        print(options.workload, budget or "-", *cells, f"{planned / measured - 1:+.1%}", sep="\t")
        torch.compiler.reset()
        gc.collect()


if __name__ == "__main__":
    main()
