"""A RoBERTa under DDP in float16, whose head takes only the masked rows.

torchrun --standalone --nproc-per-node 2 examples/distributed/roberta.py
"""

import job
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import hotpass

MASK, PAD = 256, 257


class MaskedModel(nn.Module):
    def __init__(self, config: transformers.RobertaConfig) -> None:
        super().__init__()
        whole = transformers.RobertaForMaskedLM(config)
        self.encoder, self.head = whole.roberta, whole.lm_head

    def forward(self, ids: torch.Tensor, masked: torch.Tensor) -> torch.Tensor:
        features = self.encoder(ids.masked_fill(masked, MASK)).last_hidden_state
        logits = self.head(features[masked, :])  # a size that depends on data, in the same graph
        return F.cross_entropy(logits, ids[masked])


def main() -> None:
    options = job.parser(__doc__).parse_args()
    config = transformers.RobertaConfig(
        num_hidden_layers=options.layers,
        hidden_size=options.width,
        num_attention_heads=options.width // 64,
        intermediate_size=4 * options.width,
        vocab_size=job.VOCABULARY,
        pad_token_id=PAD,
        max_position_embeddings=options.length + PAD + 1,
    )
    with job.ranks() as device:
        model = hotpass.compile(MaskedModel(config).to(device), fullgraph=True)
        replicated = nn.parallel.DistributedDataParallel(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
        scaler = torch.amp.GradScaler(device.type, init_scale=128)
        for step in range(options.steps):
            ids = job.sample(options, device)
            masked = torch.rand(ids.shape, device=device) < 0.15
            masked[0, 0] = True
            with torch.autocast(device.type, torch.float16):
                loss = replicated(ids, masked)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            job.log(step, loss)


if __name__ == "__main__":
    main()
