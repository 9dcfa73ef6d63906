"""diffusers with LoRA and checkpointing, and timm with its EMA."""

import copy

import diffusers
import pytest
import timm
import torch
import torch.nn.functional as F
from frontend import graphs
from peft import LoraConfig, inject_adapter_in_model

import hotpass

STEPS = 4


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=8,
    )
    return model, lambda rows: {"encoder_hidden_states": torch.randn(rows, 5, 8)}


def dit():
    model = diffusers.DiTTransformer2DModel(
        num_layers=5, num_attention_heads=2, attention_head_dim=8, sample_size=4, out_channels=4
    )
    for block in model.transformer_blocks:
        block.norm1.emb.class_embedder.dropout_prob = 0.0
    return model, lambda rows: {"class_labels": torch.randint(1000, (rows,))}


def traced_layers(model):
    (graph,) = hotpass.explain(model)._facts.graphs
    return [(layers.traced, layers.calls) for layers in graph.layers]


@pytest.mark.parametrize("make", [unet, dit])
def test_diffusers_with_lora_and_checkpointing(make):
    def train(model):
        torch.manual_seed(1)
        weights, losses = [p for p in model.parameters() if p.requires_grad], []
        optimizer = torch.optim.SGD(weights, lr=0.5)
        for rows in range(2, 2 + STEPS):
            latents, noise = torch.randn(2, rows, 4, 4, 4)
            predicted = model(latents, timestep=torch.randint(1000, (rows,)), **condition(rows))
            losses.append(F.mse_loss(predicted.sample, noise))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return losses, weights

    model, condition = make()
    model.requires_grad_(False)
    config = LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    inject_adapter_in_model(config, model)  # as `add_adapter` does, which DiT lacks
    model.enable_gradient_checkpointing()
    expected = train(copy.deepcopy(model))
    torch.testing.assert_close(train(hotpass.compile(model)), expected)
    assert graphs() == 1
    if make is dit:
        assert traced_layers(model)[0] == (3, 5)  # the first one's input needs no gradient


def resnet():
    block = timm.models.resnet.BasicBlock
    return timm.models.ResNet(block, (4, 1, 1, 1), channels=(64, 8, 8, 8), num_classes=5)


def vit():
    sizes = {"img_size": 32, "embed_dim": 8, "depth": 6, "num_heads": 2, "num_classes": 5}
    # A rate for each layer, too small to drop anything, since the random streams differ.
    return timm.models.VisionTransformer(drop_path_rate=1e-9, **sizes)


@pytest.mark.parametrize(("make", "layers"), [(resnet, (2, 4)), (vit, (3, 6))])
def test_timm_with_its_ema(make, layers):
    def train(model):
        torch.manual_seed(1)
        ema = timm.utils.ModelEmaV3(model, decay=0.9, use_warmup=True)
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
        for step in range(STEPS):
            images = torch.randn(4 + step, 3, 32, 32, dtype=torch.double)
            losses.append(F.cross_entropy(model(images), torch.randint(5, (len(images),))))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
            ema.update(model, step=step)
        with torch.no_grad():
            return losses, model.state_dict(), ema.module(images)

    model = make().double()
    expected = train(copy.deepcopy(model))
    torch.testing.assert_close(train(hotpass.compile(model)), expected)
    assert graphs() == 2  # one for training, and one for the average in evaluation mode
    assert layers in traced_layers(model)


def test_timm_traces_checkpointed_layers_once():
    eager = timm.models.VisionTransformer(32, 8, embed_dim=16, depth=6, num_heads=2).double()
    eager.set_grad_checkpointing()
    compiled, images = hotpass.compile(copy.deepcopy(eager)), torch.randn(2, 3, 32, 32).double()
    got, want = (
        torch.autograd.grad(model(images).square().sum(), list(model.parameters()))
        for model in (compiled, eager)
    )
    torch.testing.assert_close(got, want)
    assert "Traced 2 of 6 Block" in str(hotpass.explain(compiled))
