"""Tiny timm and diffusers models, trained for a step at two image sizes and in both formats."""

import copy

import torch

import hotpass
from conformance import architectures

SMALL = {"num_classes": 5}
TIMM = {
    "test_resnet": SMALL,
    "test_byobnet": SMALL,
    "test_efficientnet": SMALL,
    "test_efficientnet_gn": SMALL,
    "test_efficientnet_evos": SMALL,
    "test_nfnet": SMALL,
    "test_convnext": {**SMALL, "ls_init_value": 0.5},
    "test_mambaout": SMALL,
    "test_vit": {**SMALL, "depth": 2, "dynamic_img_size": True},
    "densenet121": {**SMALL, "growth_rate": 8, "block_config": (2, 2)},
}
BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
DIFFUSERS = {
    "UNet2DModel": {
        **BLOCKS,
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    },
    "UNet2DConditionModel": {
        **BLOCKS,
        "in_channels": 3,
        "cross_attention_dim": 12,
        "attention_head_dim": 2,
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    },
    "AutoencoderKL": {
        **BLOCKS,
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
    },
}
FORMATS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


def names(device):
    return [f"{model}/{layout}" for model in (*TIMM, *DIFFUSERS) for layout in FORMATS]


def check(name, device, samples, seed=0):
    return architectures.outcome(lambda: assert_trains_like_eager(name, device, seed))


def assert_trains_like_eager(name, device, seed=0):
    kind, layout = name.split("/")
    torch.manual_seed(seed)
    torch._dynamo.reset()
    eager = _build(kind).to(device, memory_format=FORMATS[layout])
    for module in eager.modules():  # Batch norm trains, and nothing draws random numbers.
        module.training = isinstance(module, torch.nn.BatchNorm2d)
    exact = copy.deepcopy(eager).double()
    model = hotpass.compile(copy.deepcopy(eager))

    for sizes in ((64, 64), (80, 96)) if kind in TIMM else ((8, 8), (12, 16)):
        images = torch.randn(3, 3, *sizes, device=device).to(memory_format=FORMATS[layout])
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            got, want = _step(model, kind, images), _step(eager, kind, images)
            truth = _step(exact, kind, images.double())
        assert got.keys() == want.keys()
        assert got["output"].stride() == want["output"].stride()
        # Behind batch norm, some gradients are zero but for rounding, and one ReLU that flips moves
        # all the others. So the whole is compared, and against float64.
        ours, theirs = (
            torch.cat([(run[key] - truth[key]).flatten() for key in truth]).norm()
            for run in (got, want)
        )
        whole = torch.cat([value.flatten() for value in truth.values()]).norm()
        for key, value in truth.items():
            error = (got[key] - value).norm()
            assert error <= 2e-2 * value.norm() + 1e-6 * whole, (
                f"{key} at {sizes} is off by {error}"
            )
        assert ours <= 2 * theirs + 1e-4 * whole, f"the step at {sizes} is off by {ours / whole}"


def _build(kind):
    if kind in TIMM:
        import timm

        return timm.create_model(kind, **TIMM[kind])
    import diffusers

    return getattr(diffusers, kind)(**DIFFUSERS[kind])


def _step(model, kind, images):
    """The output, the gradients and the buffers, by name."""
    model.zero_grad()
    conditions = []
    if kind.startswith("UNet"):
        conditions.append(torch.arange(len(images), device=images.device))
    if "Condition" in kind:
        conditions.append(images.flatten(1)[:, :60].unflatten(1, (5, 12)))
    output = model(images, *conditions)
    output = output if kind in TIMM else output.sample
    output.cos().sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    buffers = {name: buffer.double() for name, buffer in model.named_buffers()}
    return {"output": output.detach(), **gradients, **buffers}
