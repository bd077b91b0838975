"""Real training steps, unmodified and wrapped whole, at small sizes with random weights."""

import copy
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision.models as tv
from torch import nn

import wholebatch as wb
from support.oracle import loss
from support.twins import Kernels
from wholebatch._torch.trees import tensors_of

pytestmark = pytest.mark.filterwarnings("ignore")
BATCH, MICROBATCH = 5, 2


def skewed(*shape):
    return torch.randn(BATCH, *shape) + torch.randn(BATCH, *[1] * len(shape))


def timm(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=5, **options)


def smp(name):
    return getattr(pytest.importorskip("segmentation_models_pytorch"), name)("resnet18", encoder_weights=None)


def monai_unet():
    unet = pytest.importorskip("monai.networks.nets").UNet
    return unet(3, 1, 2, channels=(4, 8, 16), strides=(2, 2), num_res_units=2, norm="batch")


def transformers_resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    return ResNetForImageClassification(ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2]))


def efficientnet_with_its_own_swish():
    efficientnet = pytest.importorskip("efficientnet_pytorch").EfficientNet
    return efficientnet.from_name("efficientnet-b0", image_size=64, dropout_rate=0.0, drop_connect_rate=0.0)


SMALL, IMAGE = (3, 32, 32), (3, 64, 64)
NETWORKS = {
    "resnet18": (tv.resnet18, SMALL),
    "resnet50": (tv.resnet50, IMAGE),
    "densenet121": (tv.densenet121, IMAGE),
    "mobilenet_v3_small": (tv.mobilenet_v3_small, SMALL),
    "efficientnet_b0": (tv.efficientnet_b0, IMAGE),
    "shufflenet": (tv.shufflenet_v2_x0_5, SMALL),
    "googlenet": (lambda: tv.googlenet(init_weights=False), IMAGE),
    "lraspp": (lambda: tv.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None), IMAGE),
    "r3d_18": (tv.video.r3d_18, (3, 4, 32, 32)),
    "levit": (lambda: timm("levit_128s", img_size=64), IMAGE),
    "efficientnetv2": (lambda: timm("tf_efficientnetv2_b0"), IMAGE),
    "mobilevit": (lambda: timm("mobilevit_xxs"), IMAGE),
    "repvgg": (lambda: timm("repvgg_a0"), IMAGE),
    "resnest": (lambda: timm("resnest14d"), IMAGE),
    "u-net": (lambda: smp("Unet"), IMAGE),
    "deeplabv3+": (lambda: smp("DeepLabV3Plus"), IMAGE),
    "monai u-net": (monai_unet, (1, 16, 16, 16)),
    "transformers resnet": (transformers_resnet, SMALL),
    "efficientnet-pytorch": (efficientnet_with_its_own_swish, IMAGE),
}


def without_randomness(model):
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd) or type(module).__name__ == "StochasticDepth":
            module.p = 0.0
    return model


@pytest.fixture(autouse=True)
def _float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def compare(model, step, form, device, layer="convolution"):
    """`step(model)` runs forward and backward. All agrees within 1e-7 of the largest value of its kind."""
    model, found = without_randomness(model).to(device).train(), []
    for split in (False, True):
        twin = copy.deepcopy(model)
        torch.manual_seed(1)
        with Kernels() as kernels:
            if split and form == "block":
                with wb.exact(twin, MICROBATCH):
                    results = step(twin)
            else:
                results = step(wb.Exact(twin, MICROBATCH) if split else twin)
        # The unsplit step shows that the count can tell.
        assert (max(kernels.rows[layer] + kernels.rows[f"{layer}_backward"]) <= MICROBATCH) == split
        found.append([tensors_of(results), [p.grad for p in twin.parameters()], [*twin.buffers(), *twin.parameters()]])
    assert any(gradient is not None and gradient.any() for gradient in found[0][1])
    for theirs, ours in zip(*found, strict=True):
        assert [type(t) for t in ours] == [type(t) for t in theirs]
        pairs = [(a.double(), b.double()) for a, b in zip(ours, theirs, strict=True) if b is not None and b.numel()]
        largest = max(b.abs().max() for _, b in pairs)
        assert all((a - b).abs().max() <= 1e-7 * largest for a, b in pairs)


def backward(result):
    """Of a loss, or a dict of them."""
    sum(part.sum() for part in tensors_of(result) if part.requires_grad).backward()
    return result


each_form = pytest.mark.parametrize("form", ["wrapper", "block"])


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network(device, name):
    make, shape = NETWORKS[name]
    x = skewed(*shape).to(device)

    def step(model):
        leaf = x.clone().requires_grad_()
        outputs = tensors_of(model(leaf))
        sum(loss(y) for y in outputs).backward()
        return outputs, leaf.grad

    compare(make(), step, "wrapper", device)


@each_form
def test_a_method_other_than_forward(device, form):
    x = skewed(*SMALL).to(device)
    compare(timm("resnet10t"), lambda model: backward(loss(model.forward_features(x))), form, device)


def boxes(count, size):
    corners = torch.rand(count, 2) * size / 2
    return torch.cat([corners, corners + size / 8 + torch.rand(count, 2) * size / 3], 1)


def few_regions():
    options = {"rpn_post_nms_top_n_train": 4, "box_batch_size_per_image": 2}
    return tv.detection.fasterrcnn_resnet50_fpn_v2(num_classes=3, min_size=64, max_size=64, **options)


DETECTORS = {
    "faster r-cnn v2": few_regions,
    "retinanet v2": lambda: tv.detection.retinanet_resnet50_fpn_v2(num_classes=3, min_size=64, max_size=64),
    "ssdlite": lambda: tv.detection.ssdlite320_mobilenet_v3_large(num_classes=3, weights_backbone=None),
}


@each_form
@pytest.mark.parametrize("name", DETECTORS)
@pytest.mark.not_emulated("torchvision's kernels ask the driver")
def test_a_torchvision_detector(device, name, form):
    images = [torch.rand(3, 48 + 4 * i, 64, device=device) * (1 + i) / 3 for i in range(BATCH)]
    targets = [
        {"boxes": boxes(n, 48).to(device), "labels": torch.randint(1, 3, (n,)).to(device)} for n in (1, 3, 2, 1, 4)
    ]
    model = DETECTORS[name]()
    if name == "ssdlite":
        model.transform.fixed_size = 160, 160
    compare(model, lambda model: backward(model(images, targets)), form, device)


@each_form
@pytest.mark.parametrize("name", ["yolo11n", "yolov8n"])
def test_yolo_with_its_loss(device, name, form):
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    model = tasks.DetectionModel(f"{name}.yaml", nc=3, verbose=False)
    model.args = importlib.import_module("ultralytics.cfg").get_cfg()
    owners = torch.tensor([0.0, 0, 1, 3, 3, 3, 4])
    places = torch.cat([torch.rand(7, 2) * 0.4 + 0.3, torch.rand(7, 2) * 0.3 + 0.3], 1)
    batch = {"img": skewed(*IMAGE), "batch_idx": owners, "cls": torch.randint(3, (7, 1)).double(), "bboxes": places}
    batch = {key: tensor.to(device) for key, tensor in batch.items()}
    compare(model, lambda model: backward(model(batch) if name == "yolo11n" else model.loss(batch)), form, device)


@each_form
def test_rt_detr_with_labels(device, form):
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    backbone = RTDetrResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 24, 32], depths=[1] * 4, out_indices=[2, 3, 4])
    config = RTDetrConfig(
        backbone_config=backbone, freeze_backbone_batch_norms=False, encoder_in_channels=[16, 24, 32], d_model=32,
        encoder_hidden_dim=32, decoder_in_channels=[32] * 3, encoder_ffn_dim=32, decoder_ffn_dim=32, decoder_layers=2,
        num_queries=10, num_denoising=8, num_labels=3,
    )  # fmt: skip
    x = skewed(*IMAGE).to(device)
    labels = [
        {"class_labels": torch.randint(3, (n,)).to(device), "boxes": (torch.rand(n, 4) * 0.3 + 0.3).to(device)}
        for n in (1, 3, 2, 1, 2)
    ]
    compare(RTDetrForObjectDetection(config), lambda model: backward(model(x, labels=labels).loss), form, device)


def pspnet():
    """mmcv-lite has no compiled operators, which mmsegmentation imports and PSPNet never calls."""
    pytest.importorskip("mmcv")
    with mock.patch("mmcv.utils.ext_loader.load_ext", lambda _, names: SimpleNamespace(**dict.fromkeys(names))):
        importlib.import_module("mmseg.models")
    importlib.import_module("mmengine.registry").init_default_scope("mmseg")
    norm = {"type": "BN"}
    backbone = {"type": "ResNetV1c", "depth": 18, "stem_channels": 8, "base_channels": 8, "norm_cfg": norm}
    head = {"channels": 8, "num_classes": 3, "norm_cfg": norm}
    config = {
        "type": "EncoderDecoder",
        "data_preprocessor": {"type": "SegDataPreProcessor", "size": (64, 64)},
        "backbone": {**backbone, "dilations": (1, 1, 2, 4), "strides": (1, 2, 1, 1)},
        "decode_head": {"type": "PSPHead", "in_channels": 64, "in_index": 3, **head},
        "auxiliary_head": {"type": "FCNHead", "in_channels": 32, "in_index": 2, **head},
    }
    return sys.modules["mmseg.registry"].MODELS.build(config)


@each_form
def test_pspnet_through_train_step(device, form):
    model = pspnet()
    from mmengine.optim import OptimWrapper
    from mmengine.structures import PixelData
    from mmseg.structures import SegDataSample

    model.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].double())  # its preprocessor gives float32
    images, labels = skewed(*IMAGE), torch.randint(3, (BATCH, 1, 64, 64))
    labels[1, :, :20] = 255

    def step(model):
        samples = [SegDataSample(gt_sem_seg=PixelData(data=label)) for label in labels]
        optimizer = OptimWrapper(torch.optim.SGD(model.parameters(), 0.1))
        optimizer.zero_grad = lambda: None  # keeps the gradients to compare
        return model.train_step({"inputs": list(images), "data_samples": samples}, optimizer)

    compare(model, step, form, device)


def test_mmengine_initialises_a_wrapped_backbone():
    models = [pspnet(), pspnet()]
    models[1].backbone = wb.Exact(models[1].backbone, 2)
    for model in models:
        torch.manual_seed(0)
        model.init_weights()
    torch.testing.assert_close(models[1].backbone.state_dict(), models[0].backbone.state_dict())


@each_form
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.not_emulated("it needs cuDNN's CTC")
def test_a_conformer_with_ctc(device, masked, form):
    from transformers import Wav2Vec2ConformerConfig, Wav2Vec2ConformerForCTC

    dropouts = "hidden_dropout activation_dropout attention_dropout final_dropout layerdrop conformer_conv_dropout"
    config = Wav2Vec2ConformerConfig(
        vocab_size=8, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16,
        conv_dim=(8, 8), conv_stride=(4, 4), conv_kernel=(8, 4), num_conv_pos_embeddings=4, mask_time_prob=0.0,
        conv_depthwise_kernel_size=3, num_conv_pos_embedding_groups=2, **dict.fromkeys(dropouts.split(), 0.0),
    )  # fmt: skip
    model, x, labels = (
        Wav2Vec2ConformerForCTC(config),
        skewed(400).to(device),
        torch.randint(1, 8, (BATCH, 4)).to(device),
    )
    lengths = torch.tensor([400, 300, 350, 200, 400])[:, None]
    heard = (torch.arange(400) < lengths).long().to(device)

    def frames(path, x):
        return (torch.arange(x.shape[-1]) < lengths * x.shape[-1] // 400).to(device)

    def step(model):
        with wb.masked(model, frames) if masked else torch.enable_grad():
            result = model(x, attention_mask=heard, labels=labels)
        return backward(result.loss), result.logits

    # Stock has no masks, so there the oracle is the converted layer, which has tests of its own against stock.
    compare(wb.convert(model) if masked else model, step, form, device)


@each_form
def test_simclr_with_its_loss_inside(device, form):
    pytest.importorskip("lightly")
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead

    class SimCLR(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone, self.head, self.loss = timm("resnet10t"), SimCLRProjectionHead(5, 16, 8), NTXentLoss()

        def forward(self, *views):
            return self.loss(*(self.head(self.backbone(view)) for view in views))

    views = skewed(*SMALL).to(device), skewed(*SMALL).to(device)
    compare(SimCLR(), lambda model: backward(model(*views)), form, device)


@each_form
@pytest.mark.not_emulated("PyG asks for CUDA's version")
def test_gin_on_a_batch_of_graphs(device, form):
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(torch.randn(n, 4) + n, torch.randint(n, (2, 2 * n))) for n in (3, 5, 4, 7)]
    batch = geometric.data.Batch.from_data_list(graphs).to(device)

    def step(model):
        return backward(loss(geometric.nn.global_add_pool(model(batch.x, batch.edge_index), batch.batch)))

    compare(geometric.nn.GIN(4, 8, 3, 2, norm="batch_norm"), step, form, device, layer="addmm")


@each_form
def test_a_dcgan_with_spectral_norm(device, form):
    norm = nn.utils.parametrizations.spectral_norm

    class Gan(nn.Module):
        def __init__(self):
            super().__init__()
            self.draw = nn.Sequential(
                *(norm(nn.ConvTranspose2d(6, 8, 4)), nn.BatchNorm2d(8), nn.ReLU(True)),
                *(nn.ConvTranspose2d(8, 3, 4, 2, 1), nn.Tanh()),
            )
            self.judge = nn.Sequential(
                *(norm(nn.Conv2d(3, 8, 4, 2, 1)), nn.BatchNorm2d(8), nn.LeakyReLU(0.2, True)),
                *(norm(nn.Conv2d(8, 1, 4)), nn.Flatten(0)),
            )

        def train_both(self, real):
            judge, draw = (torch.optim.SGD(part.parameters(), 0.1) for part in (self.judge, self.draw))
            fake = self.draw(torch.randn(BATCH, 6, 1, 1, device=device))
            first = backward(F.softplus(-self.judge(real)).mean() + F.softplus(self.judge(fake.detach())).mean())
            judge.step()
            second = backward(F.softplus(-self.judge(fake)).mean())
            draw.step()
            return first, second, fake

    real = skewed(3, 8, 8).to(device)
    compare(Gan(), lambda model: [model.train_both(real) for _ in range(2)], form, device)


@each_form
def test_deep_inversion_hooks(device, form):
    x = skewed(*SMALL).to(device)

    def step(model):
        gaps, leaf = [], x.clone().requires_grad_()

        def compare_statistics(layer, inputs, _):
            values = inputs[0].transpose(0, 1).flatten(1)
            gaps.append((layer.running_var - values.var(1)).norm() + (layer.running_mean - values.mean(1)).norm())

        for layer in model.eval().modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.register_forward_hook(compare_statistics)
        return backward(loss(model(leaf)) + sum(gaps)), leaf.grad

    compare(timm("resnet10t"), step, form, device)


@each_form
def test_quantisation_aware_training(form):
    from torch.ao import quantization

    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)]
    model = nn.Sequential(quantization.QuantStub(), *layers, quantization.DeQuantStub())
    model = quantization.fuse_modules_qat(model, [["1", "2", "3"], ["4", "5"]])
    model.qconfig = quantization.get_default_qat_qconfig("fbgemm", version=0)
    torch.set_default_dtype(torch.float32)  # observers keep their ranges in it
    model, x = quantization.prepare_qat(model), skewed(3, 8, 8).double()
    compare(model, lambda model: backward(loss(model(x))), form, "cpu")
