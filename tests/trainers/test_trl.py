"""TRL's trainers with LoRA follow their eager losses, and soon stop compiling."""

import pytest
import torch
import trl
from datasets import Dataset
from language import graphs, new_model, new_tokenizer, texts
from peft import LoraConfig
from transformers import TrainerCallback, set_seed

import hotpass

STEPS = 6


def supervised(model, settings, **more):
    data = Dataset.from_dict({"text": texts(96, 1)})
    return trl.SFTTrainer(model, trl.SFTConfig(**settings, **more), train_dataset=data, **common())


def preferences(model, settings):
    columns = ("prompt", "chosen", "rejected")
    data = Dataset.from_dict(
        {name: [f" {text}" for text in texts(24, seed)] for seed, name in enumerate(columns)}
    )
    return trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=data, **common())


def rewards(model, settings):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=5)
    data = Dataset.from_dict({"prompt": texts(24, 1)})
    return trl.GRPOTrainer(model, reward, config, train_dataset=data, **common())


def common():
    return {"processing_class": new_tokenizer(), "peft_config": LoraConfig(task_type="CAUSAL_LM")}


TRAINERS = {
    "sft": supervised,
    "packed": lambda *args: supervised(*args, packing=True, max_length=32),
    "padding_free": lambda *args: supervised(*args, padding_free=True, max_length=None),
    "dpo": preferences,
    "grpo": rewards,
}


class Counts(TrainerCallback):
    def __init__(self):
        self.graphs = []

    def on_step_end(self, *args, **kwargs):
        self.graphs.append(graphs())


def train(make, model, folder):
    settings = {
        "output_dir": str(folder),
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "disable_tqdm": True,
    }
    set_seed(0)
    trainer = make(model, settings)
    trainer.add_callback(counts := Counts())
    trainer.train()
    rows = [row for row in trainer.state.log_history if "loss" in row]
    return torch.tensor([[row["loss"], row["grad_norm"]] for row in rows]), counts.graphs


@pytest.mark.parametrize(
    ("name", "compacts"), [*((name, False) for name in TRAINERS), ("sft", True), ("dpo", True)]
)
def test_follows_eager_and_settles(name, compacts, tmp_path, monkeypatch):
    if compacts:  # as on a GPU, where the head gets only the rows that have a label
        monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda device: True)
    expected, _ = train(TRAINERS[name], new_model(), tmp_path)
    model = hotpass.compile(new_model())
    losses, counts = train(TRAINERS[name], model, tmp_path)
    torch.testing.assert_close(losses, expected, rtol=1e-3, atol=1e-5)
    assert 0 < counts[2] == counts[-1]
    history = model.forward._hotpass_history
    assert sum(graph.executable.trains for graph in history.graphs) == 1
    assert not [note for note in history.notes if note.kind == "break"]
