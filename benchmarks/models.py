"""Other kinds of model, with their losses, at a half, a quarter and an eighth of the memory, or else at their floor."""

import copy
import os
import re
import tempfile

import torch
import torch.nn.functional as F
import torchvision.models as tv

import wholebatch as wb
from budgets import EXACT_SIZES, Contender, cells, race, results
from timing import isolated


def labelled(model, shape, device, classes=1000, dense=False):
    x = torch.randn(shape, device=device)
    labels = torch.randint(classes, (len(x), *(shape[2:] if dense else ())), device=device)
    return model, lambda model: F.cross_entropy(model(x), labels)


def unet(device):
    from segmentation_models_pytorch import Unet

    return labelled(Unet("resnet18", encoder_weights=None, classes=2), (16, 3, 128, 128), device, 2, dense=True)


def unet_3d(device):
    from monai.networks.nets import UNet

    model = UNet(3, 1, 2, channels=(16, 32, 64), strides=(2, 2), num_res_units=2, norm="batch")
    return labelled(model, (8, 1, 64, 64, 64), device, 2, dense=True)


def retinanet(device):
    model = tv.detection.retinanet_resnet50_fpn_v2(num_classes=3, min_size=128, max_size=128)
    images = list(torch.rand(16, 3, 128, 128, device=device))
    boxes = torch.tensor([[10.0, 20, 90, 100], [50, 40, 120, 110]], device=device)
    targets = [{"boxes": boxes, "labels": torch.tensor([1, 2], device=device)} for _ in images]
    return model, lambda model: sum(model(images, targets).values())


def yolo(device):
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=tempfile.gettempdir())
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11n.yaml", nc=3, verbose=False)
    model.args = get_cfg()
    batch = {"img": torch.rand(16, 3, 256, 256), "batch_idx": torch.arange(48.0) // 3, "cls": torch.rand(48, 1).round()}
    batch = {key: x.to(device) for key, x in (batch | {"bboxes": torch.rand(48, 4) * 0.3 + 0.3}).items()}
    return model, lambda model: model(batch)[0].sum()


def two_views(device):
    views, pairs = torch.randn(2, 32, 3, 96, 96, device=device), torch.arange(32, device=device)

    def loss(model):
        a, b = (F.normalize(model(view)) for view in views)
        return F.cross_entropy(a @ b.T * 10, pairs)

    return tv.resnet18(num_classes=128), loss


MODELS = {
    "U-Net on ResNet-18, 16 at 128²": unet,
    "3-D U-Net, 8 at 64³": unet_3d,
    "MobileNetV3, 32 at 160²": lambda device: labelled(tv.mobilenet_v3_large(), (32, 3, 160, 160), device),
    "DenseNet-121, 16 at 128²": lambda device: labelled(tv.densenet121(), (16, 3, 128, 128), device),
    "RetinaNet, 16 at 128²": retinanet,
    "YOLO11n, 16 at 256²": yolo,
    "Two views, ResNet-18, 32 at 96²": two_views,
}


def measure(name, device):
    model, loss = MODELS[name](device)

    def under(title, memory):
        twin = copy.deepcopy(model).to(device)

        def step():
            with wb.exact(twin, memory=memory):
                loss(twin).backward()

        return Contender(title, twin, step, explained=True)

    under("", "auto").step()  # PyTorch imports its meta kernels on first use
    contenders = [Contender(f"**{name}**", model.to(device), lambda: loss(model).backward()).measure(device)]
    for divisor in (2, 4, 8):
        try:
            contenders.append(under(f"1/{divisor}", 1 / divisor).measure(device))
        except wb.WholebatchError as error:
            share = float(re.search(r"memory=([\d.]+\d)", str(error))[1])
            contenders.append(under(f"its floor, 1/{1 / share:.1f}", share).measure(device))
            break
    race(contenders, device, rounds=2)
    return [cells(one, contenders[0]) for one in contenders]


def report(device):
    return results([row for name in MODELS for row in isolated(measure, name, device, environment=EXACT_SIZES)])
