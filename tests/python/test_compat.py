"""Hotpass survives a torch whose private names have moved, or have changed their meaning."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import private_names
import pytest
import torch

import hotpass
from hotpass import _startup
from hotpass._compat.table import COMPILER, FEATURES, TESTED_RELEASES, is_tested


def test_table_has_every_private_name_that_the_source_uses():
    common, lacking = private_names.listed(COMPILER), ""
    for feature, names in private_names.needed().items():
        if missing := names - common - private_names.listed(feature):
            lacking += f'Add to `uses` of "{feature.name}":\n{private_names.as_rows(missing)}'
    assert not lacking, lacking


def test_table_has_no_name_that_the_source_has_ceased_to_use():
    for feature, names in private_names.needed().items():
        assert {name.rstrip("?").replace(":", ".") for name in feature.names()} <= names


def test_a_build_without_cuda_has_all_that_is_required():
    names = [name for feature in FEATURES for name in feature.names()]
    assert [name for name in names if "_cuda_" in name and not name.endswith("?")] == []


def test_every_feature_is_on_with_this_torch():
    assert _startup.start()
    assert {feature.name: feature.problem for feature in FEATURES if not feature.check()} == {}


@pytest.mark.parametrize("feature", [f for f in FEATURES if f.self_test], ids=lambda f: f.self_test)
def test_self_test_passes_and_leaves_no_trace(feature, monkeypatch, tmp_path):
    monkeypatch.setenv("HOTPASS_CACHE_DIR", str(tmp_path))
    _startup.start()
    from hotpass._capture import self_tests

    state = torch.get_rng_state()
    assert self_tests.failure_of(feature) is None
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch._dynamo.utils.counters
    monkeypatch.setattr(self_tests, feature.self_test, None)  # the cache answers from now on
    assert self_tests.failure_of(feature) is None


def test_only_releases_count_as_tested():
    newest = TESTED_RELEASES[-1]
    assert is_tested(f"{newest}.0") and is_tested(f"{newest}.2+cu130")
    assert not any(map(is_tested, [f"{newest}.0.dev20300101", f"{newest}.0a0+git1", "2.99.0"]))


def test_manual_lists_the_tested_releases():
    page = Path(__file__).parents[2] / "docs" / "torch.md"
    assert f"tested with torch {' and '.join(TESTED_RELEASES)}" in page.read_text()


@pytest.fixture(scope="module")
def drifted():
    """What each scenario of drift.py saw, in a process of its own."""
    environment = {**os.environ, "HOTPASS_STRICT": "0"}
    script = Path(__file__).with_name("drift.py")
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_torch_that_drifts_turns_one_feature_off_with_one_warning(drifted):
    expected = {
        "import_of_a_shortcut_moves": ("layer reuse", True),
        "patched_name_moves": ("compiling unique", True),
        "essential_name_moves": ("compiling", False),
        "patch_is_removed": ("layer reuse", True),
        "patched_function_is_no_longer_called": ("layer reuse", True),
    }
    assert drifted.keys() == expected.keys()
    for scenario, (feature, compiles) in expected.items():
        seen = drifted[scenario]
        assert seen["error"] is None, seen["error"]
        assert (seen["off"], seen["compiled"]) == ([feature], compiles), scenario
        assert len(seen["warnings"]) == 1, seen["warnings"]
        assert f"turned off {feature} on torch" in seen["warnings"][0]


@pytest.mark.parametrize("backend", [None, "hotpass"])
def test_compiled_code_runs_while_another_thread_traces(backend):
    compile = hotpass.compile if backend is None else torch.compile(backend=backend)
    other, x, results = compile(lambda x: x + 1), torch.ones(3), []
    other(x)

    @torch.compiler.allow_in_graph
    def calls_from_another_thread(y):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(other, x).result())
        return 2 * y

    compile(lambda y: calls_from_another_thread(y))(x)
    assert len(results) > 1
    torch.testing.assert_close(results, [x + 1] * len(results))
