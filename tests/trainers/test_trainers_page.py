import torch
from datasets import Dataset
from language import collate, graphs, loader, new_model, new_tokenizer, sentences, texts
from manual import run_samples


def test_samples_run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    model = new_model()
    before = model.lm_head.weight.detach().clone()
    given = {"collate": collate, "dataset": sentences(16, 1), "loader": loader(8, 2)}
    given |= {"load_model": new_model, "tokenizer": new_tokenizer()}
    given["texts"] = Dataset.from_dict({"text": texts(96, 1)})
    run_samples("trainers.md", model=model, **given)
    assert graphs() > 0 and not torch.equal(model.lm_head.weight.cpu(), before)
