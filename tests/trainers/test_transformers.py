"""transformers' Trainer, PEFT and `generate`."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from language import collate, graphs, new_model, sentences
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import LlamaForCausalLM, Trainer, TrainingArguments

import hotpass


def train(model, folder, resume=None, **settings):
    """Eight steps, with an evaluation and a checkpoint after every four. Gives what was logged."""
    arguments = TrainingArguments(
        folder,
        max_steps=8,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.5,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=4,
        save_steps=4,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **settings,
    )

    def collate_known_columns(rows):
        assert "unused" not in rows[0], "the Trainer could not read the signature of forward"
        return collate(rows)

    trainer = Trainer(model, arguments, collate_known_columns, sentences(48, 1), sentences(10, 2))
    trainer.train(resume_from_checkpoint=resume and str(resume))
    names = ("loss", "grad_norm", "eval_loss")
    log = trainer.state.log_history
    return {name: torch.tensor([row[name] for row in log if name in row]) for name in names}


def with_lora(model):
    model.enable_input_require_grads()
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return get_peft_model(model, config)


def continuation(model, **settings):
    prompt = torch.tensor([[0, 0, 7, 8, 9], [30, 31, 32, 33, 34]], device=model.device)
    output = model.eval().generate(
        input_ids=prompt,
        attention_mask=(prompt != 0).long(),
        max_new_tokens=6,
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )
    return output.sequences, output.logits


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointing"])
def test_trainer(tmp_path, checkpointing):
    settings = {"gradient_checkpointing": checkpointing}
    eager, compiled = new_model(), hotpass.compile(new_model())
    expected = train(eager, tmp_path / "eager", **settings)
    assert expected["eval_loss"][1] < expected["eval_loss"][0]
    torch.testing.assert_close(train(compiled, tmp_path / "compiled", **settings), expected)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    # Training and evaluation. Checkpointing adds a hook that older Dynamos break the graph at.
    assert 2 <= graphs() <= 2 + checkpointing

    resumed = hotpass.compile(new_model())
    log = train(resumed, tmp_path / "resumed", tmp_path / "compiled/checkpoint-4", **settings)
    torch.testing.assert_close(log, expected)
    saved = LlamaForCausalLM.from_pretrained(tmp_path / "resumed/checkpoint-8")
    torch.testing.assert_close(saved.state_dict(), eager.state_dict(), check_device=False)


def test_unchanged_script_under_hotpass_run(tmp_path):
    script, report = tmp_path / "train.py", tmp_path / "report.json"
    script.write_text(
        f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n"
        "from test_transformers import new_model, torch, train\n"
        "torch.save(train(new_model(), sys.argv[1], torch_compile=True), sys.argv[1] + '/log')"
    )
    command = [sys.executable, "-m", "hotpass", "run", "--report", report, script, tmp_path]
    subprocess.run(command, check=True, timeout=600)
    torch.testing.assert_close(torch.load(tmp_path / "log"), train(new_model(), tmp_path / "eager"))
    compiled = json.loads(report.read_text())["graphs"]
    assert [(g["function"], g["calls"]) for g in compiled] == [("LlamaForCausalLM", 16)]
    loaded = LlamaForCausalLM.from_pretrained(tmp_path / "checkpoint-8")
    expected = LlamaForCausalLM.from_pretrained(tmp_path / "eager/checkpoint-8")
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict())


def test_trainer_does_not_take_the_name_of_the_backend(tmp_path):
    """The manual says so. When this fails, it has a shorter way to give."""
    with pytest.raises(ValueError, match="'HOTPASS' is not a valid DynamoBackend"):
        train(new_model(), tmp_path, torch_compile_backend="hotpass")


@pytest.mark.parametrize("reentrant", [False, True], ids=["default", "reentrant"])
def test_lora_with_gradient_checkpointing(tmp_path, reentrant):
    settings = {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }
    eager, compiled = with_lora(new_model()), hotpass.compile(with_lora(new_model()))
    expected = train(eager, tmp_path / "eager", **settings)
    assert expected["grad_norm"].min() > 0
    torch.testing.assert_close(train(compiled, tmp_path / "compiled", **settings), expected)
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    assert 2 <= graphs() <= 4

    resumed = hotpass.compile(with_lora(new_model()))
    log = train(resumed, tmp_path / "resumed", tmp_path / "compiled/checkpoint-4", **settings)
    torch.testing.assert_close(log, expected)

    loaded = PeftModel.from_pretrained(new_model(), tmp_path / "resumed/checkpoint-8")
    merged = hotpass.compile(loaded.to(eager.device).merge_and_unload())
    torch.testing.assert_close(continuation(compiled), continuation(eager))
    torch.testing.assert_close(continuation(merged), continuation(eager))


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_beams": 2}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["greedy", "beams", "static cache"],
)
def test_generate_does_not_compile_for_each_token(settings):
    eager = new_model()
    compiled = hotpass.compile(copy.deepcopy(eager))
    torch.testing.assert_close(continuation(compiled, **settings), continuation(eager, **settings))
    assert 0 < graphs() <= 3
