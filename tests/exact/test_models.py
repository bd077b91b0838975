"""`Exact` on real models, unmodified. `make test ARGS="--all-models"` runs the whole list."""

import copy

import pytest
import torch
import torchvision.models as tv
from torch import nn

import wholebatch as wb
from support.oracle import loss
from wholebatch._torch.trees import tensors_of


def timm(name, **options):
    import timm

    return timm.create_model(name, num_classes=5, **options)


def smp(name):
    import segmentation_models_pytorch as smp

    return getattr(smp, name)("resnet18", encoder_weights=None)


def monai_unet():
    from monai.networks.nets import UNet

    return UNet(3, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=2, norm="batch")


def transformers_resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    return ResNetForImageClassification(ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2]))


IMAGE = (3, 64, 64)
QUICK = {
    "resnet18": (tv.resnet18, (3, 32, 32)),
    "small densenet": (lambda: tv.DenseNet(4, (3, 2), 8), (3, 32, 32)),
    "mobilenet_v3_small": (tv.mobilenet_v3_small, (3, 32, 32)),
    "shufflenet": (tv.shufflenet_v2_x0_5, (3, 32, 32)),
    "levit": (lambda: timm("levit_128s", img_size=64), IMAGE),
    "transformers resnet": (transformers_resnet, (3, 32, 32)),
}
REST = {
    "resnet50": (tv.resnet50, IMAGE),
    "densenet121": (tv.densenet121, IMAGE),
    "efficientnet_b0": (tv.efficientnet_b0, IMAGE),
    "googlenet": (lambda: tv.googlenet(init_weights=False), IMAGE),
    "lraspp": (lambda: tv.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), IMAGE),
    "r3d_18": (tv.video.r3d_18, (3, 4, 32, 32)),
    "efficientnetv2": (lambda: timm("tf_efficientnetv2_b0"), IMAGE),
    "mobilevit": (lambda: timm("mobilevit_xxs"), IMAGE),
    "repvgg": (lambda: timm("repvgg_a0"), IMAGE),
    "resnest": (lambda: timm("resnest14d"), IMAGE),
    "u-net": (lambda: smp("Unet"), IMAGE),
    "deeplabv3+": (lambda: smp("DeepLabV3Plus"), IMAGE),
    "monai u-net": (monai_unet, (1, 16, 16, 16)),
}


def without_randomness(model):
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0
    return model


def check(model, x, microbatch=2):
    """Everything within 1e-7 of the oracle, relative to the largest value of its kind."""
    model = without_randomness(model).to(x.device).double()
    found = []
    exact = wb.Exact(copy.deepcopy(model), microbatch)
    for each in (exact, model):
        leaf = x.double().requires_grad_()
        outputs = tensors_of(each(leaf))
        sum(loss(y) for y in outputs).backward()
        gradients = [parameter.grad for parameter in each.parameters()]
        found.append([outputs, [leaf.grad], gradients, list(each.buffers())])
    for ours, theirs in zip(*found, strict=True):
        assert [t is None for t in ours] == [t is None for t in theirs]
        pairs = [(a.double(), b.double()) for a, b in zip(ours, theirs, strict=True) if b is not None and b.numel()]
        largest = max([b.abs().max() for _, b in pairs], default=0)
        assert all((a - b).abs().max() <= 1e-7 * largest for a, b in pairs)
    return exact


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(name, marks=pytest.mark.all_models) for name in REST)])
def test_a_real_model(device, name):
    make, shape = {**QUICK, **REST}[name]
    x = torch.randn(5, *shape, device=device) + torch.randn(5, *[1] * len(shape), device=device)
    exact = check(make(), x)
    assert exact._captured  # or every step would capture again
