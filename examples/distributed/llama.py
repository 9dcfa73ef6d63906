"""A Llama at stage 2 or 3, built from the meta device, in bfloat16 with float32 master weights.

    torchrun --standalone --nproc-per-node 2 examples/distributed/llama.py --stage 3 --folder run

With --folder it resumes from there, on any number of ranks, and leaves a checkpoint and a plain
state_dict there.
"""

from pathlib import Path

import job
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import state_dict as states

import hotpass


def resume(model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    weights, moments = states.get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    states.set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)


def save(model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> None:
    weights, moments = states.get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)
    whole = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    plain = states.get_model_state_dict(model, options=whole)
    if dist.get_rank() == 0:
        torch.save(plain, folder / "weights.pt")


def main() -> None:
    parser = job.parser(__doc__)
    parser.add_argument("--stage", type=int, default=3, choices=[2, 3])
    parser.add_argument("--budget", help='the memory of one rank, such as "70GiB"')
    parser.add_argument("--offload", action="store_true")
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    config = transformers.LlamaConfig(
        num_hidden_layers=options.layers,
        hidden_size=options.width,
        num_attention_heads=options.width // 64,
        intermediate_size=options.width * 11 // 4,
        vocab_size=job.VOCABULARY,
        use_cache=False,
    )
    with job.ranks() as device:
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        hotpass.shard(
            model,
            stage=options.stage,
            dtype=torch.bfloat16,
            memory_budget=options.budget,
            max_shapes={"input_ids": (options.batch, options.length)},
            offload=options.offload,
            init=model._init_weights,
        )
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
        if options.folder and (options.folder / ".metadata").exists():
            resume(model, optimizer, options.folder)
        for step in range(options.steps):
            ids = job.sample(options, device)
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            job.log(step, loss)
        if options.folder:
            save(model, optimizer, options.folder)


if __name__ == "__main__":
    main()
