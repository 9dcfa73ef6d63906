import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from language import graphs, loader, new_model

import hotpass


def keep(model):
    return model


def train(folder, before=keep, after=keep, epochs=(0, 1), precision="no"):
    """Compiles `before` or `after` `prepare`. Gives each epoch's losses, and the last weights."""
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision=precision)
    model = before(new_model())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5)
    model, optimizer, training, held_out = accelerator.prepare(
        model, optimizer, loader(16, 1), loader(8, 2)
    )
    model = after(model)
    if epochs[0] > 0:
        accelerator.load_state(folder / f"epoch-{epochs[0] - 1}")
    losses = []
    for epoch in epochs:
        model.train()
        for batch in training:
            with accelerator.accumulate(model):
                loss = model(**batch, use_cache=False).loss
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.detach())
        model.eval()
        with torch.no_grad():
            losses.extend(model(**batch, use_cache=False).loss for batch in held_out)
        accelerator.save_state(folder / f"epoch-{epoch}")
    model = accelerator.unwrap_model(model, keep_fp32_wrapper=False, keep_torch_compile=False)
    logits = model(torch.tensor([[5, 6, 7]], device=accelerator.device), use_cache=False).logits
    assert logits.dtype == torch.float32
    return torch.stack(losses).view(len(epochs), -1), model.state_dict()


WAYS = {
    "before prepare": {"before": hotpass.compile},
    "after prepare": {"after": hotpass.compile},
    "backend": {"after": lambda model: torch.compile(model, backend="hotpass")},
}


@pytest.mark.parametrize("way", WAYS)
def test_accelerate(tmp_path, way):
    losses, weights = train(tmp_path / "eager")
    torch.testing.assert_close(train(tmp_path, **WAYS[way]), (losses, weights))
    assert graphs() > 0
    torch.testing.assert_close(train(tmp_path, epochs=(1,), **WAYS[way]), (losses[1:], weights))


@pytest.mark.parametrize("way", WAYS)
def test_mixed_precision_strays_no_further_than_eager(tmp_path, way):
    def weights(**settings):
        return torch.cat([w.flatten() for w in train(tmp_path, **settings)[1].values()])

    exact, eager = weights(), weights(precision="bf16")
    compiled = weights(precision="bf16", **WAYS[way])
    assert graphs() > 0
    assert 0 < (compiled - exact).norm() <= 2 * (eager - exact).norm()
