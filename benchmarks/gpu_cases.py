"""What the `gpu` section measures."""

from typing import NamedTuple

DIVISORS = 2, 4, 8  # of stock's peak of allocated memory


class Row(NamedTuple):
    title: str
    model: str  # in torchvision
    batch: int
    blocks: tuple[str, ...]  # the classes that a user would checkpoint
    size: int = 224


ROWS = {
    "resnet50": Row("ResNet-50, 256", "resnet50", 256, ("Bottleneck",)),
    "resnet50-64": Row("ResNet-50, 64", "resnet50", 64, ("Bottleneck",)),
    "deeplab": Row("DeepLabV3-ResNet-50, 16 at 768²", "deeplabv3_resnet50", 16, ("Bottleneck", "ASPP"), 768),
    "mobilenet": Row("MobileNetV3-Large, 512", "mobilenet_v3_large", 512, ("InvertedResidual",)),
    "efficientnet": Row("EfficientNet-B0, 256", "efficientnet_b0", 256, ("MBConv",)),
    "densenet": Row("DenseNet-121, 256", "densenet121", 256, ("_DenseLayer",)),
    "regnet": Row("RegNetY-3.2GF, 256", "regnet_y_3_2gf", 256, ("ResBottleneckBlock",)),
    "convnext": Row("ConvNeXt-Tiny, 256", "convnext_tiny", 256, ("CNBlock",)),
}


BY_HAND = {
    "llama": "Llama, 16 sequences of 2,048",
    "llama-long": "Llama, 1 of 16,384",
    "gpt2": "GPT-2 with dropout, 32 of 1,024",
    "segresnet": "SegResNet, 1 at 160³",
    "unet": "3-D U-Net, 2 at 128³",
    "resnet50-512": "ResNet-50, 512 at 224²",
}
TILES = {
    "segresnet/4": "SegResNet, 1 at 160³, in 1/4",
    "segresnet/10": "The same in 1/10",
    "unet/6": "3-D U-Net, 2 at 128³, in 1/6",
    "resnet34": "ResNet-34, 1 at 16,384², in 8 GiB",
}


class Varied(NamedTuple):
    title: str
    shapes: list[tuple[int, int]]  # the samples and image size of each step, in turn
    scalar: bool  # whether a Python number in mid-model changes at each step
    steps: int


SIZES, SHORT = [(64, size) for size in range(176, 256, 8)], (41, 224)
VARIED = {
    "sizes": Varied("ten image sizes in turn", SIZES, False, 50),
    "short": Varied("a short last batch", [(64, 224)] * 4 + [SHORT], False, 50),
    "scalar": Varied("a scalar that changes at each step", [(64, 224)], True, 50),
    "together": Varied("all three", [*SIZES, SHORT], True, 1000),
}


class Published(NamedTuple):
    """Images a second at 224², from results/ in github.com/huggingface/pytorch-image-models."""

    batch: int  # in training. Inference is at 512
    training: int  # benchmark-train-amp-nhwc-pt112-cu113-rtx3090.csv, at commit 16664ea
    inference: int  # benchmark-infer-amp-nhwc-pt240-cu124-rtx4090.csv, at commit 7479d45


PUBLISHED = {
    "resnet50": Published(512, 1218, 5088),
    "mobilenetv3_large_100": Published(512, 2732, 16892),
    "efficientnet_b0": Published(512, 1752, 9832),
    "densenet121": Published(256, 914, 3896),
    "regnety_032": Published(384, 497, 3891),
    "convnext_tiny": Published(256, 819, 4845),
}
