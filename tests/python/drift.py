"""Changes torch as a later release might, each time in a forked child, and prints what happened."""

import copy
import json
import multiprocessing
import pickle
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
import torch._dynamo.source
import torch._functorch.aot_autograd
from torch import nn
from torch._dynamo.side_effects import SideEffects

import hotpass
from hotpass._compat.table import FEATURES


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x, log):
        log.append(1)
        return self.linear(x)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(5))

    def forward(self, x, log):
        for layer in self.layers:
            x = layer(x, log)
        return x * len(log)


@torch.no_grad()
def matches_eager(compile=hotpass.compile):
    model, x, log = Stack(), torch.ones(1, 2), []
    expected = model(x, [])
    torch.testing.assert_close(compile(model)(x, log), expected)
    assert len(log) == 5


def import_of_a_shortcut_moves():
    del torch._dynamo.source.GenericAttrSource
    matches_eager()


def patched_name_moves():
    del torch._subclasses.fake_impls._unique
    matches_eager()


def essential_name_moves():
    del torch._functorch._aot_autograd.descriptors.SyntheticBaseAOTInput
    matches_eager(lambda model: pickle.loads(pickle.dumps(copy.copy(hotpass.compile(model)))))
    assert hotpass.compile(abs)(-1) == 1
    graphs = dict(torch._dynamo.utils.counters["stats"])
    matches_eager(lambda model: torch.compile(model, backend="hotpass"))
    torch._dynamo.utils.counters["stats"] = graphs  # Dynamo still traces under torch.compile


def patch_is_removed():
    original = SideEffects.check_allowed_side_effect
    hotpass.compile(abs)
    SideEffects.check_allowed_side_effect = original
    matches_eager()


def patched_function_is_no_longer_called():
    torch.__version__ = type(torch.__version__)("2.99.0")
    original, initialize = SideEffects.check_allowed_side_effect, SideEffects.__init__

    def bypass(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        self.check_allowed_side_effect = original.__get__(self)

    SideEffects.__init__ = bypass
    matches_eager(lambda model: torch.compile(model, backend="hotpass"))


def observe(scenario):
    error = None
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            scenario()
        except Exception:
            error = traceback.format_exc()
    return scenario.__name__, {
        "error": error,
        "off": [feature.name for feature in FEATURES if not feature.is_on],
        "compiled": bool(torch._dynamo.utils.counters["stats"].get("unique_graphs")),
        "warnings": [str(w.message) for w in seen if w.category.__module__.startswith("hotpass")],
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    scenarios = [
        import_of_a_shortcut_moves,
        patched_name_moves,
        essential_name_moves,
        patch_is_removed,
        patched_function_is_no_longer_called,
    ]
    seen = []
    for scenario in scenarios:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            seen.append(child.submit(observe, scenario).result())
    print(json.dumps(dict(seen)))
