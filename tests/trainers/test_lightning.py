import lightning
import pytest
import torch
from language import graphs, loader, new_model

import hotpass


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = new_model()

    def forward(self, batch):
        return self.model(**batch, use_cache=False).loss

    def training_step(self, batch):
        loss = self(batch)
        self.log("loss", loss, on_epoch=True, batch_size=len(batch["labels"]))
        return loss

    def validation_step(self, batch):
        self.log("held_out", self(batch), batch_size=len(batch["labels"]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2, momentum=0.5)


def train(compile, folder, epochs, resume=None):
    trainer = lightning.Trainer(
        max_epochs=epochs,
        devices=1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    task = Task()
    trainer.fit(compile(task), loader(16, 1), loader(8, 2), ckpt_path=resume)
    saved = trainer.checkpoint_callback.best_model_path
    return (dict(trainer.callback_metrics), task.state_dict()), saved


@pytest.mark.parametrize(
    "compile",
    [hotpass.compile, lambda task: torch.compile(task, backend="hotpass")],
    ids=["hotpass.compile", "backend"],
)
def test_lightning(tmp_path, compile):
    expected, _ = train(lambda task: task, tmp_path / "eager", epochs=2)
    _, checkpoint = train(compile, tmp_path / "first", epochs=1)
    assert graphs() > 0
    resumed, checkpoint = train(compile, tmp_path / "second", epochs=2, resume=checkpoint)
    torch.testing.assert_close(resumed, expected)
    loaded = Task.load_from_checkpoint(checkpoint)
    torch.testing.assert_close(loaded.state_dict(), expected[1], check_device=False)
