"""The report's page in headless Chromium: `make test-browser`."""

import contextlib
import json
import shutil
import subprocess
import sys

import pytest
from isolation import temporary_cache  # noqa: F401
from playwright.sync_api import sync_playwright

# Two ranks, with markup in the script's name, in its source and in an executor's name.
SCRIPT = """
import os
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce
import hotpass

def kernel(x):
    return x.erf()

kernel.__name__ = "<img src=x>"
executor = hotpass.executor(torch.ops.aten.erf)(kernel)

@torch.compile(options={"executors": [executor]})
def loss(x, weight):
    total = all_reduce(x, "sum", dist.group.WORLD)
    hidden = (x @ weight).tanh()  # </code><script>document.title = "run"</script>
    return (hidden.erf() * total).sum()

dist.init_process_group("gloo")
weight = torch.randn(256, 256, requires_grad=True)
for _ in range(2):
    loss(torch.randn(512, 256), weight).backward()
with open(f"facts-{dist.get_rank()}.json", "w") as file:
    file.write(hotpass.explain(loss).to_json())
layers = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4)))
model = torch.nn.parallel.DistributedDataParallel(hotpass.compile(layers), bucket_cap_mb=1)
for _ in range(2):
    model(torch.randn(8, 1024)).sum().backward()
dist.destroy_process_group()
"""


# It starts its ranks itself, and trains one model under FSDP2, one under DDP and one sharded.
SPAWNING = """
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
import hotpass

def stack():
    return torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(256, 4, 1024) for _ in range(3)))

def train(rank):
    dist.init_process_group("gloo", "file://store", rank=rank, world_size=2)
    by_block = stack()
    for layer in by_block:
        layer.forward = torch.compile(layer.forward)
        fully_shard(layer)
    replicated = torch.nn.parallel.DistributedDataParallel(torch.compile(stack()), bucket_cap_mb=1)
    sharded = hotpass.shard(stack(), stage=3, memory_budget="1GiB")
    models = [fully_shard(by_block), replicated, sharded]
    optimizer = torch.optim.SGD([{"params": model.parameters()} for model in models])
    for _ in range(3):
        for model in models:
            model(torch.randn(64, 8, 256)).sum().backward()
        optimizer.step()
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    (folder / '<b>"train.py').write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = ["-m", "hotpass", "run", "--report", "report-{rank}.html", '<b>"train.py']
    subprocess.run(
        [*torchrun, "--local-addr=127.0.0.1", *command], cwd=folder, check=True, timeout=600
    )
    return folder


@contextlib.contextmanager
def opened(path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(path.as_uri())
        while (closed := page.locator(".graph:not([open]) > summary")).count():
            closed.first.click()
        yield page
        assert (requests, complaints) == ([page.url], [])


@pytest.fixture
def page(folder):
    with opened(folder / "report-0.html") as page:
        yield page


def test_profiled_step_shows_every_librarys_collectives_and_the_schedule(tmp_path):
    (tmp_path / "train.py").write_text(SPAWNING.replace("store", str(tmp_path / "store")))
    command = ["-m", "hotpass", "run", "--report", "report.html", "--profile-step=3", "train.py"]
    subprocess.run([sys.executable, *command], cwd=tmp_path, check=True, timeout=600)
    with opened(tmp_path / "report.html") as page:
        for lane in ("Compute", "gloo:all_gather", "gloo:all_reduce", "gloo:all_to_all"):
            bars = page.locator(f'#overlap svg[aria-label="{lane}"] rect').all()
            assert len(bars) >= 3 and any(bar.bounding_box()["width"] > 0 for bar in bars[:9]), lane
        sharding = page.locator(".sharding")
        sharding.locator("summary").click()
        for shown in ("stage 3 on 2 ranks", "of a budget of 1.0 GiB", "gather 0, gather 1"):
            assert shown in sharding.inner_text()
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_each_rank_saves_a_page(folder):
    assert sorted(path.name for path in folder.glob("*.html")) == ["report-0.html", "report-1.html"]


def test_kernel_opens_to_its_lines_and_code(page):
    kernel = page.locator(".kernel", has_text="hotpass_tanh_").first
    assert not kernel.locator("pre").is_visible()
    kernel.locator("summary").click()
    assert kernel.locator("pre").is_visible()
    for shown in ("define ", "Not fused with matmul", '<b>"train.py:17', "</code><script>"):
        assert shown in kernel.inner_text()


def test_names_and_source_stay_text(page):
    assert page.title() == "Hotpass report"
    assert page.locator("script, img, .line b").count() == 0
    assert "<img src=x>" in page.locator("#executors").inner_text()


def test_kernels_come_by_time(page):
    cells = page.locator(".graph").first.locator(".time + span").all_inner_texts()
    shares = [int(cell.strip(" %\n")) for cell in cells]
    assert len(shares) > 4 and shares == sorted(shares, reverse=True)


def test_chart_is_highest_at_the_peak(page, folder):
    memory = json.loads((folder / "facts-0.json").read_text())["graphs"][0]["memory"]
    graph = page.locator(".graph", has_text="hotpass_tanh_")
    is_filled = "(area, x) => area.isPointInFill(new DOMPoint(x, 0.1))"
    total = graph.locator(".memory polygon").first
    assert total.evaluate(is_filled, memory["peak_action"] + 0.5)
    assert not total.evaluate(is_filled, len(memory["timeline"]["input"]) - 0.5)
    assert "saved" in graph.locator(".alive").inner_text()


def test_pauses_for_ddp_are_shown(page):
    graph = page.locator(".graph", has_text="Sequential")
    assert graph.locator("rect.blocked", has_text="paused").count() > 0


def test_collective_is_shown_in_flight(page):
    assert "all_reduce" in page.locator("rect.flight").text_content()
    assert page.locator("rect.flight").bounding_box()["width"] > 0


@pytest.mark.parametrize("width", [400, 1400])
def test_page_fits_the_window(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
