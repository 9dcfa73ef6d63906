"""Trainers around `hotpass.shard` on two Gloo ranks, each against its run under DDP."""

import functools
import os
import warnings

import datasets
import lightning
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from language import collate, loader, new_model, new_tokenizer, sentences, texts
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from ranks.pool import pool, preload  # noqa: F401
from ranks.training import counting_graphs, whole
from safetensors.torch import load_file

import hotpass
import hotpass.lightning

# ruff: noqa: F811

preload("test_sharded", *(f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "grpo")))
STAGES = [1, 3]
LORA = {"r": 3, "target_modules": ["q_proj", "down_proj"], "task_type": "CAUSAL_LM"}


def as_under_torchrun():
    rank, count = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GROUP_RANK="0")
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def model_at(stage):
    model = new_model()
    model.config.tie_word_embeddings, model.config.use_cache = True, False
    model.tie_weights()
    return hotpass.shard(model, stage=stage) if stage else model


def weights_of(model):
    return {name: whole(value).clone() for name, value in model.state_dict().items()}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def arguments(folder, kind=transformers.TrainingArguments, **settings):
    """A step has the same sentences on any number of ranks that divides 6."""
    defaults = {
        "per_device_train_batch_size": 6 // dist.get_world_size(),
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 1,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # or rounding errors would decide the sign of some updates
        "max_grad_norm": 0.1,
        "bf16": False,
    }
    fixed = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
    return kind(str(folder), **fixed, **defaults | settings)


def outcome(trainer, resume=None):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume and str(resume))
    dist.barrier()
    logged = [
        {key: float(entry[key]) for key in ("loss", "grad_norm", "eval_loss") if key in entry}
        for entry in trainer.state.log_history
    ]
    return weights_of(trainer.model), logged


# --- Trainer ---


def run_trainer(folder, stage, resume=None, **settings):
    as_under_torchrun()
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    data = {"train_dataset": sentences(48, 1), "eval_dataset": sentences(48, 2)}
    args = arguments(folder, **evaluation, **settings)
    return outcome(transformers.Trainer(model_at(stage), args, collate, **data), resume)


def trainer_matches_ddp(folder, stage):
    expected = run_trainer(folder / "ddp", None)
    with counting_graphs() as graphs:
        assert_close(run_trainer(folder / "first", stage), expected)
    assert graphs or stage != STAGES[0]
    assert_close(run_trainer(folder / "second", stage, folder / "first/checkpoint-2"), expected)
    loaded = transformers.LlamaForCausalLM.from_pretrained(folder / "first/checkpoint-4")
    saved = transformers.LlamaForCausalLM.from_pretrained(folder / "ddp/checkpoint-4")
    assert_close(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("stage", STAGES)
def test_trainer(pool, tmp_path, stage):
    pool.run(2, trainer_matches_ddp, tmp_path, stage)


def strays_no_further_than_ddp(folder):
    def weights(stage, **settings):
        found, _ = run_trainer(folder, stage, **settings)
        return torch.cat([weight.flatten() for weight in found.values()])

    exact = weights(None)
    gap = (weights(3, bf16=True) - exact).norm()
    assert 1e-4 < gap <= 2 * (weights(None, bf16=True) - exact).norm()


def test_trainer_in_mixed_precision(pool, tmp_path):
    pool.run(2, strays_no_further_than_ddp, tmp_path)


def generates_and_saves(folder):
    config = transformers.T5Config(
        vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    torch.manual_seed(0)
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.tensor([[3, 4, 5]])
    generate = functools.partial(model.generate, ids, max_new_tokens=2 + 2 * dist.get_rank())
    with torch.compiler.set_stance("force_eager"):
        expected, weights = generate(), weights_of(model)
        hotpass.shard(model, stage=3)
        assert generate().equal(expected)
    model.save_pretrained(folder)
    dist.barrier()
    assert_close(weights_of(type(model).from_pretrained(folder)), weights)


def test_ranks_generate_different_lengths_and_save_a_plain_model(pool, tmp_path):
    pool.run(2, generates_and_saves, tmp_path)


# --- TRL ---


def run_sft(folder, stage, resume=None):
    """The trainer adds the adapters, after `hotpass.shard`."""
    as_under_torchrun()
    trainer = trl.SFTTrainer(
        model_at(stage),
        arguments(folder, trl.SFTConfig),
        train_dataset=datasets.Dataset.from_dict({"text": texts(48, 1)}),
        processing_class=new_tokenizer(),
        peft_config=peft.LoraConfig(**LORA, modules_to_save=["input_layernorm"]),
    )
    return outcome(trainer, resume)


def run_dpo(folder, stage, resume=None):
    """The model is its own reference, with its adapters turned off."""
    as_under_torchrun()
    model = peft.get_peft_model(model_at(None), peft.LoraConfig(**LORA))
    pairs = {"prompt": [f"{text} " for text in texts(48, 1)]}
    pairs |= {"chosen": texts(48, 2), "rejected": texts(48, 3)}
    trainer = trl.DPOTrainer(
        hotpass.shard(model, stage=stage) if stage else model,
        args=arguments(folder, trl.DPOConfig, gradient_checkpointing=False),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=new_tokenizer(),
    )
    return outcome(trainer, resume)


def run_grpo(folder, stage, resume=None):
    """It generates between its steps."""

    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    as_under_torchrun()
    trainer = trl.GRPOTrainer(
        model_at(stage),
        reward,
        arguments(folder, trl.GRPOConfig, num_generations=2, max_completion_length=4),
        train_dataset=datasets.Dataset.from_dict({"prompt": texts(48, 1)}),
        processing_class=new_tokenizer(),
        peft_config=peft.LoraConfig(**LORA),
    )
    warnings.simplefilter("error", hotpass.RecompileWarning)  # each step adds a hook
    return outcome(trainer, resume)


def trl_matches_ddp(run, folder, stage):
    expected = run(folder / "ddp", None)
    assert_close(run(folder / "first", stage), expected)
    assert_close(run(folder / "second", stage, folder / "first/checkpoint-2"), expected)
    adapters = (
        folder / name / "checkpoint-4/adapter_model.safetensors" for name in ("first", "ddp")
    )
    assert_close(*map(load_file, adapters))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("run", [run_sft, run_dpo, run_grpo])
def test_trl_with_lora(pool, tmp_path, run, stage):
    pool.run(2, trl_matches_ddp, run, tmp_path, stage)


# --- Accelerate ---


def run_accelerate(folder, stage, epochs=(0, 1)):
    as_under_torchrun()
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = model_at(stage)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader(32, 1))
    if epochs[0]:
        accelerator.load_state(folder / "0")
    for epoch in epochs:
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(folder / str(epoch))
    accelerator.save_model(model, folder / "model")
    dist.barrier()
    return weights_of(accelerator.unwrap_model(model))


def accelerate_matches_ddp(folder, stage):
    expected = run_accelerate(folder / "ddp", None)
    assert_close(run_accelerate(folder, stage), expected)
    assert_close(run_accelerate(folder, stage, epochs=(1,)), expected)
    saved = load_file(folder / "model/model.safetensors")
    assert len(saved) == len(expected) - 1  # which is tied
    assert_close(saved, {name: expected[name] for name in saved})


@pytest.mark.parametrize("stage", STAGES)
def test_accelerate(pool, tmp_path, stage):
    pool.run(2, accelerate_matches_ddp, tmp_path, stage)


# --- Lightning ---


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model_at(None)

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("held_out", self.model(**batch).loss, batch_size=1, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3)


def run_lightning(folder, stage, epochs, resume=None):
    as_under_torchrun()
    kind = functools.partial(hotpass.lightning.ShardStrategy, stage=stage) if stage else DDPStrategy
    trainer = lightning.Trainer(
        strategy=kind(cluster_environment=TorchElasticEnvironment()),
        accelerator="cpu",
        devices=2,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
    )
    task = Task()
    trainer.fit(task, loader(32, 1), loader(8, 2), ckpt_path=resume)
    saved = trainer.checkpoint_callback.best_model_path
    return (trainer.callback_metrics["held_out"], weights_of(task)), saved


def lightning_matches_ddp(folder, stage):
    expected, _ = run_lightning(folder / "ddp", None, epochs=2)
    _, checkpoint = run_lightning(folder / "first", stage, epochs=1)
    resumed, checkpoint = run_lightning(folder / "second", stage, epochs=2, resume=checkpoint)
    assert_close(resumed, expected)
    assert_close(dict(Task.load_from_checkpoint(checkpoint).state_dict()), expected[1])


@pytest.mark.parametrize("stage", STAGES)
def test_lightning(pool, tmp_path, stage):
    pool.run(2, lightning_matches_ddp, tmp_path, stage)


# --- Another number of ranks ---


def resumes_as_ddp_does(folder):
    checkpoint = folder / "first/checkpoint-2"
    with pytest.MonkeyPatch.context() as patch:  # Trainer asks for "cpu:0", which torch refuses
        patch.setattr(torch.serialization, "_get_restore_location", lambda _: lambda data, _: data)
        expected = run_trainer(folder / "ddp", None, checkpoint)
    assert_close(run_trainer(folder / "second", 1, checkpoint), expected)


def takes_the_first_steps(folder):
    run_trainer(folder / "first", 3)


def test_trainer_resumes_on_three_ranks(pool, tmp_path):
    pool.run(2, takes_the_first_steps, tmp_path)
    pool.run(3, resumes_as_ddp_does, tmp_path)
