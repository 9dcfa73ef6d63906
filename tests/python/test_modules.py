"""A compiled module stays compiled, and stays itself, when it is copied, edited or saved."""

import copy
import functools
import gc
import io
import json
import pickle
import pickletools
import types
from pathlib import Path

import pytest
import torch
from torch import nn

import hotpass
from hotpass import pickles

X = torch.ones(3)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.temperature = nn.Parameter(torch.full((3,), 2.0)), 1

    def forward(self, x):
        return x * self.weight / self.temperature, torch.compiler.is_compiling()


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def gives(result, value, *, compiled=True):
    return (result[0].tolist(), result[1]) == ([value] * 3, compiled)


def test_shallow_copy_computes_with_its_own_attributes():
    student = hotpass.compile(Head())
    teacher = copy.copy(student)
    teacher.temperature = 4
    assert gives(teacher(X), 0.5) and gives(teacher.forward(X), 0.5) and gives(student(X), 2)
    assert type(teacher) is Head


def test_replicas_of_data_parallel_use_their_own_weights_and_compile_once():
    model = hotpass.compile(Head())
    for scale in (2, 3, 4):
        replica = model._replicate_for_data_parallel()
        replica.weight = model.weight * scale
        assert gives(replica(X), 2 * scale)
        del replica
        gc.collect()
    assert graphs() == 1


def shifted(self, x):
    return x + self.weight, torch.compiler.is_compiling()


def test_forward_that_is_installed_later_is_compiled():
    model = hotpass.compile(Head())
    first = model.forward
    model.forward = types.MethodType(shifted, model)
    assert gives(model.forward(X), 3) and gives(copy.deepcopy(model)(X), 3)
    model.forward = first
    assert gives(model(X), 2)
    del model.forward
    model.forward = functools.partial(shifted, model)
    assert gives(model(X), 3, compiled=False)


def test_wrapper_around_a_compiled_forward_joins_its_graph():
    model = hotpass.compile(Head(), fullgraph=True)
    inner = model.forward
    middle = functools.wraps(inner)(lambda x: inner(x))
    model.forward = functools.wraps(middle)(lambda x: (middle(x)[0] + 5, middle(x)[1]))
    assert gives(model(X), 7) and graphs() == 1
    assert len(json.loads(hotpass.explain(model).to_json())["graphs"]) == 1


def test_other_instances_of_the_class_stay_eager():
    hotpass.compile(Head())
    other = copy.copy(Head())
    other.forward = installed = types.MethodType(shifted, other)
    assert other.forward is installed and gives(other(X), 3, compiled=False)


def test_subclass_still_reaches_the_setattr_of_its_mixin():
    class Doubling(nn.Module):
        def __setattr__(self, name, value):
            super().__setattr__(name, value * 2 if name == "temperature" else value)

    class Both(Head, Doubling):
        pass

    hotpass.compile(Head())
    assert Both().temperature == 2


@pytest.mark.parametrize("target", ["module", "method", "caller"])
def test_forward_that_is_edited_in_place_takes_effect(target):
    class Scale(nn.Module):
        def forward(self, x, by=1, *, shift=0):
            return x * 2 * by + shift

    def edited(self, x, by, *, shift):
        return x * 3 * by + shift

    model = Scale()
    targets = {"module": model, "method": model.forward, "caller": lambda x: model(x)}
    compiled = hotpass.compile(targets[target])
    assert compiled(X)[0] == 2
    Scale.forward.__defaults__ = (5,)
    assert compiled(X)[0] == 10
    Scale.forward.__kwdefaults__ = {"shift": 1}
    assert compiled(X)[0] == 11
    Scale.forward.__code__ = edited.__code__
    assert compiled(X)[0] == 16


def test_pickle_names_nothing_of_hotpass_but_one_function():
    keywords = {"memory_budget": "1GiB", "max_shapes": {"x": (9,)}, "executors": ["fusion"]}
    model = hotpass.compile(Head(), fullgraph=True, dynamic=False, **keywords)
    model(X)
    data = pickle.dumps(model, protocol=2)
    names = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in names if "hotpass" in name} == {"hotpass.pickles restore_forward"}
    loaded = pickle.loads(data)
    assert loaded.forward._settings == model.forward._settings and gives(loaded(X), 2)


def test_pickle_of_a_later_format_is_refused():
    with pytest.raises(ValueError, match="upgrade Hotpass"):
        pickles.restore_forward(pickles.FORMAT + 1, Head(), {})


def test_format_1_opens_is_compiled_and_gives_its_saved_results():
    """The file was written by the first release. Never write it again; a new format adds one."""
    saved = torch.load(Path(__file__).with_name("stored") / "format-1.pt", weights_only=False)
    for model, inputs, expected in saved.values():
        torch.save(model, again := io.BytesIO())
        assert b"hotpass._" not in again.getvalue()
        before = graphs()
        model.zero_grad()
        output = model(*inputs)
        output.square().sum().backward()
        torch.testing.assert_close([output, *(p.grad for p in model.parameters())], expected)
        assert graphs() > before
    settings = saved["every keyword"][0].forward._settings
    assert (settings.fullgraph, settings.dynamic, settings.budget.bytes) == (True, False, 2**30)
