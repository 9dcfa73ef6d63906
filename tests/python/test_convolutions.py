"""Convolutions, the layout of the images around them, and the norms and pools between them."""

import functools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from programs import BF16, Maker, assert_as_accurate_as_eager
from test_operators import assert_like_eager

import hotpass


@pytest.fixture(autouse=True)
def _exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


# The function, and the sizes of its input and its weight.
CONVOLUTIONS = {
    "1-d": (lambda *a: F.conv1d(*a, 2, 1), (2, 4, 9), (6, 4, 3)),
    "grouped": (lambda *a: F.conv2d(*a, (2, 1), (1, 2), (1, 2), 2), (2, 4, 8, 7), (6, 2, 3, 2)),
    "3-d": (lambda *a: F.conv3d(*a, 2, 1), (2, 3, 4, 5, 6), (6, 3, 3, 3, 3)),
    "transposed": (lambda *a: F.conv_transpose2d(*a, 2, 1, 1, 2), (2, 4, 5, 6), (4, 3, 3, 3)),
}


@pytest.mark.parametrize("frozen", [None, 0, 1], ids=["both", "weight", "input"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_has_eagers_values_and_strides(name, frozen, device):
    convolve, *sizes = CONVOLUTIONS[name]
    inputs = [Maker(device)(*size) for size in (*sizes, (6,))]
    if frozen is not None:
        inputs[frozen] = inputs[frozen].detach()
    assert_like_eager(lambda *a: convolve(*a).tanh(), *inputs)


def block(x, first, bias, second, scale):
    h = F.silu(F.group_norm(F.conv2d(x, first, bias, padding=1), 4, scale, bias))
    h = F.batch_norm(F.conv2d(h, second), None, None, scale, bias, True).relu()
    return F.max_pool2d(x + h, 3, 2, 1), h


def block_inputs(device, dtype=torch.float32):
    sizes = [(3, 16, 7, 10), (16, 16, 3, 3), (16,), (16, 16, 1, 1), (16,)]
    return [Maker(device)(*size, dtype=dtype) for size in sizes]


def test_images_are_channels_last_inside_and_as_in_eager_outside(device, dumped):
    assert_like_eager(block, *block_inputs(device))
    backward = dumped("backward")
    images = re.findall(r"\[\w+, 16, 7, 10\]\{\d+, (\d+),[^\n]*= (?:buffer|aten)", backward)
    assert set(images) == {"1"}
    assert "u8[" in backward and "i64[" not in backward.partition("tangents")[0]


def test_volumes_stay_convolution_nodes_on_a_gpu(emulated_cuda):
    inputs = [Maker("cpu")(*size) for size in ((2, 3, 4, 5, 6), (6, 3, 3, 2, 3))]
    assert assert_like_eager(lambda x, w: F.conv3d(x, w, None, 2, 1), *inputs) == set()


def test_block_as_cuda(emulated_cuda):
    assert_as_accurate_as_eager(block, block_inputs("cpu"))


AS_GEMMS = {
    "1 x 1": (F.conv2d, (2, 8, 3, 5), (16, 8, 1, 1)),
    "strided": (lambda x, w: F.conv2d(x, w, stride=(2, 3)), (2, 8, 6, 7), (16, 8, 1, 2)),
    "patches": (lambda x, w: F.conv2d(x, w, stride=4), (2, 3, 9, 8), (16, 3, 4, 4)),
    "transposed": (lambda x, w: F.conv_transpose2d(x, w, stride=2), (2, 8, 3, 5), (8, 4, 2, 2)),
}
SHORT_DEPTHWISE = {
    "causal": (lambda x, w: F.conv1d(x.mT, w, padding=3, groups=8)[..., :9], (2, 9, 8), (8, 1, 4)),
    "dilated": (lambda x, w: F.conv1d(x, w, None, 1, 1, 2, 4), (2, 4, 11), (4, 1, 3)),
}


@pytest.mark.parametrize("name", [*AS_GEMMS, *SHORT_DEPTHWISE])
def test_convolutions_that_a_gpu_does_without_cudnn(name, device, request, dumped):
    if device == "cpu":
        request.getfixturevalue("emulated_cuda")
    convolve, *sizes = {**AS_GEMMS, **SHORT_DEPTHWISE}[name]
    x, weight = (Maker(device)(*size, dtype=BF16) for size in sizes)
    assert_as_accurate_as_eager(convolve, [x, torch.nn.Parameter(weight)])
    plans = dumped("forward-plan") + dumped("backward-plan")
    assert "aten.convolution" not in plans
    assert ("matmul" in plans) == (name in AS_GEMMS)


def test_input_gradient_of_a_depthwise_convolution_is_a_convolution(device, request, dumped):
    if device == "cpu":
        request.getfixturevalue("emulated_cuda")
    inputs = [Maker(device)(*size) for size in ((2, 8, 9, 11), (8, 1, 5, 3))]
    assert_like_eager(
        lambda x, w: F.conv2d(x, w, None, 1, (1, 3), (1, 2), 8), *inputs, dynamic=False
    )
    assert "= convolution(" in dumped("backward-plan")


def stem(x, scale):
    return F.max_pool2d(F.batch_norm(x, None, None, scale, scale, True).relu(), 3, 2, 1)


# The function, the sizes of its second input, and how many rows a thread of backward takes.
STRIDED = {
    "pooling": (stem, (32,), 4),
    "depthwise": (lambda x, w: F.conv2d(x, w, None, 2, 1, 1, 32), (32, 1, 3, 3), 4),
    "bilinear": (lambda x, w: F.interpolate(x, None, 2.0, "bilinear"), (1,), 4),
}


@pytest.mark.parametrize("name", STRIDED)
def test_neighbouring_pixels_share_their_loads(name, emulated_cuda, dumped):
    function, sizes, rows = STRIDED[name]
    x = torch.randn(2, 32, 32, 36).to(memory_format=torch.channels_last).requires_grad_()
    second = torch.randn(sizes, requires_grad=name != "bilinear")
    assert_as_accurate_as_eager(function, [x, second], hotpass.compile(function, dynamic=False))
    assert f"kernel [{2 * 32 * 36 // rows}, 32]" in dumped("backward-plan")


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_gradient_of_embedding_bags_is_a_scatter(mode, device, request, dumped):
    if device == "cpu":
        request.getfixturevalue("emulated_cuda")
    ids = torch.tensor([3, 1, 2, 2, 9, 3, 3, 0], device=device)
    starts = torch.tensor([0, 2, 2, 4, 8], device=device)

    def bags(table, scales):
        settings = {"per_sample_weights": scales if mode == "sum" else None, "padding_idx": 2}
        return F.embedding_bag(ids, table, starts, mode=mode, include_last_offset=True, **settings)

    assert_like_eager(bags, Maker(device)(10, 12), Maker(device)(8).detach())
    assert "scatter.add" in dumped("backward")


NORMS = {
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "group": lambda x: F.group_norm(x, 2),
    "instance": F.instance_norm,
}


@pytest.mark.parametrize("name", NORMS)
def test_statistics_take_one_pass_and_survive_a_large_mean(name, device, dumped):
    x = torch.randn(4, 6, 20, 20, device=device) + 3e4
    x[:, :, 0, 0] += 50
    error = hotpass.compile(NORMS[name])(x) - NORMS[name](x.double())
    assert error.abs().max() < 2 * 3e4 * torch.finfo().eps  # which rounding the mean costs
    assert len(re.findall(r"load #1 ", dumped("forward-plan"))) <= 2


RESIZES = {
    "nearest x 2": {"scale_factor": 2},
    "nearest": {"size": (11, 4)},
    "exact x 1.7": {"scale_factor": 1.7, "mode": "nearest-exact"},
    "bilinear x 4": {"scale_factor": (4, 1), "mode": "bilinear"},
    "bilinear": {"scale_factor": (2.3, 0.6), "mode": "bilinear"},
    "exact": {"size": (15, 9), "mode": "nearest-exact"},
    "bilinear to a size": {"size": (15, 3), "mode": "bilinear"},
    "aligned": {"size": (13, 1), "mode": "bilinear", "align_corners": True},
}


@pytest.mark.parametrize("name", RESIZES)
def test_gradient_of_upsampling_is_a_gather(name, device, dumped):
    x = Maker(device)(2, 3, 5, 7)
    assert assert_like_eager(lambda x: F.interpolate(x, **RESIZES[name]), x) == set()
    assert "scatter" not in dumped("backward")


def test_neighbouring_pixels_of_an_enlarged_image_share_their_loads(emulated_cuda, dumped):
    def f(x):
        return F.interpolate(x, None, 2.0, "bilinear")

    x = torch.randn(2, 32, 24, 14, dtype=BF16).to(memory_format=torch.channels_last)
    assert_as_accurate_as_eager(f, [x], hotpass.compile(f, dynamic=False))
    plan = dumped("forward-plan")
    assert re.findall(r"kernel \[.*", plan) == [f"kernel [{2 * 24 * 14}, 32]"]
    assert plan.count("load") <= 9


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiased_resizing_takes_symbolic_sizes(mode, device):
    def f(table, x):
        return F.interpolate(table, x.shape[2:], mode=mode, antialias=True) * x

    assert_like_eager(f, Maker(device)(1, 3, 8, 8), Maker(device)(2, 3, 5, 11), dynamic=True)


def test_max_pooling_chooses_as_eager_does_among_equals_and_nans(device):
    values = torch.tensor([-torch.inf, -torch.inf, 1, 1, torch.inf, torch.nan], device=device)
    for count in (2, 4, 6):
        x = values[torch.randint(count, (2, 8, 9, 9), device=device)]
        pool = functools.partial(F.max_pool2d, x, 3, 2, 1, return_indices=True)
        torch.testing.assert_close(hotpass.compile(lambda f: f())(pool), pool(), equal_nan=True)


def test_later_image_sizes_compile_nothing(device):
    net = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 7, 2, 3),
        torch.nn.BatchNorm2d(8),
        torch.nn.ReLU(),
        torch.nn.MaxPool2d(3, 2, 1),
        torch.nn.AvgPool2d(2, 2, ceil_mode=True, count_include_pad=False),
        torch.nn.Conv2d(8, 8, 1, 2),
        torch.nn.GroupNorm(2, 8),
        torch.nn.Upsample(scale_factor=2),
        torch.nn.Conv2d(8, 4, 3, padding=1),
        torch.nn.AdaptiveAvgPool2d(1),
    ).to(device)
    compiled, counts = hotpass.compile(lambda x: net(x)), []
    for sizes in ((32, 32), (40, 32), (57, 33), (64, 64), (136, 170)):
        x = torch.randn(1, 3, *sizes, device=device, requires_grad=True)
        got, want = (torch.autograd.grad(f(x).square().sum(), x) for f in (compiled, net))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert counts[-1] == counts[1]


def test_same_padding_keeps_symbolic_sizes_short(device, dumped):
    def f(x, weight):
        for taps, stride in ((3, 2), (5, 2), (1, 2), (2, 2), (3, 3)):
            sizes = reversed(x.shape[2:])
            pads = [max((math.ceil(n / stride) - 1) * stride + taps - n, 0) for n in sizes]
            x = F.pad(x, [side for pad in pads for side in (pad // 2, pad - pad // 2)])
            x = F.conv2d(x, weight[..., :taps, :taps], stride=stride)
        return x

    compiled, weight = hotpass.compile(f, dynamic=True), torch.randn(2, 2, 5, 5, device=device) / 4
    for sizes in ((128, 160), (131, 113), (150, 201)):
        x = torch.randn(3, 2, *sizes, device=device)
        torch.testing.assert_close(compiled(x, weight), f(x, weight))
    assert "max(0" not in dumped("input")


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def kernels_of(work):
    with torch.profiler.profile() as profile:
        work()
        torch.cuda.synchronize()
    return " ".join(event.name for event in profile.events())


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
@pytest.mark.parametrize(("groups", "autotunes"), [(1, False), (1, True), (4, True), (16, False)])
def test_cudnn_is_called_without_aten(dtype, groups, autotunes):
    def f(x, weight):
        return F.conv2d(x, weight, None, (2, 1), (1, 2), (1, 2), groups)

    x, weight = (Maker("cuda")(*s, dtype=dtype) for s in ((4, 16, 9, 12), (32, 16 // groups, 3, 3)))
    inputs, compiled = [x, torch.nn.Parameter(weight)], hotpass.compile(f)
    with torch.backends.cudnn.flags(enabled=True, benchmark=autotunes, allow_tf32=False):
        assert_like_eager(f, *inputs)
        compiled(*inputs).sum().backward()
        assert "aten::conv" not in kernels_of(lambda: compiled(*inputs).sum().backward())


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("convolve", [F.conv3d, F.conv_transpose3d], ids=["plain", "transposed"])
def test_cudnn_takes_volumes(convolve, dtype):
    def f(x, weight):
        return convolve(x, weight, None, (1, 2, 1), (1, 0, 2))

    x, weight = (Maker("cuda")(*s, dtype=dtype) for s in ((2, 16, 5, 8, 7), (16, 16, 3, 2, 3)))
    assert assert_like_eager(f, x, torch.nn.Parameter(weight)) == set()


@needs_gpu
def test_cudnn_follows_the_settings_of_each_step():
    net = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3, padding=1) for _ in range(6))).cuda()
    x = torch.randn(8, 64, 16, 16, device="cuda")
    truth, compiled = net.double()(x.double()), hotpass.compile(lambda x: net(x))
    net.float()

    def error(**flags):
        with torch.backends.cudnn.flags(**{"enabled": True, "allow_tf32": False, **flags}):
            errors = [(compiled(x) - truth).norm() / truth.norm() for _ in range(8)]  # some replay
        return max(errors)

    if torch.cuda.get_device_capability() >= (8, 0):
        assert 5e-6 < error(allow_tf32=True) < 1e-2
    assert max(error(), error(deterministic=True), error(enabled=False)) < 5e-6


@needs_gpu
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic", "area"])
def test_autocast_resizes_in_the_dtype_that_eager_does(mode):
    def f(x):
        y = F.interpolate(x, scale_factor=2, mode=mode)
        return y, x.to(y.dtype)

    with torch.autocast("cuda", BF16):
        assert_like_eager(f, Maker("cuda")(2, 8, 5, 7, dtype=BF16))
