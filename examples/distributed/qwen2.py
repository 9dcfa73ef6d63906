"""A Qwen2 at stage 1, with gradient accumulation. No rank pads its batch to another's length.

torchrun --standalone --nproc-per-node 2 examples/distributed/qwen2.py
"""

import contextlib

import job
import torch
import transformers

import hotpass


def main() -> None:
    parser = job.parser(__doc__)
    parser.add_argument("--accumulate", type=int, default=2, help="batches in a step")
    options = parser.parse_args()
    config = transformers.Qwen2Config(
        num_hidden_layers=options.layers,
        hidden_size=options.width,
        num_attention_heads=options.width // 64,
        num_key_value_heads=2,
        intermediate_size=4 * options.width,
        vocab_size=job.VOCABULARY,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with job.ranks() as device:
        model = hotpass.shard(transformers.Qwen2ForCausalLM(config), stage=1)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
        for step in range(options.steps):
            for remaining in reversed(range(options.accumulate)):
                ids = job.sample(options, device)
                with model.no_sync() if remaining else contextlib.nullcontext():
                    loss = model(input_ids=ids, labels=ids).loss
                    (loss / options.accumulate).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            job.log(step, loss)


if __name__ == "__main__":
    main()
