"""Small versions of the models that are shortest of memory, each in a share of what stock takes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from exact.test_one_sample import fits, language_model, randn

pytestmark = pytest.mark.filterwarnings("ignore")


def classifying(x):
    labels = torch.arange(len(x)) % 5
    return lambda model: F.cross_entropy(model(x), labels).backward()


@pytest.mark.parametrize("checkpoints", [False, True])
def test_lora(checkpoints):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["c_attn", "c_fc"], init_lora_weights=False, fan_in_fan_out=True)
    model, ids = peft.get_peft_model(language_model("gpt2"), config), torch.randint(500, (8, 128))
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})

    def step(model):
        F.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), ids.flatten()).backward()

    assert fits(1 / 2 if checkpoints else 1 / 4, model.train(), step).flops_ratio == 1  # a share of less


@pytest.mark.parametrize(("batch", "share"), [(16, 1 / 6), (1, 1 / 2)])
def test_vit(batch, share):
    timm = pytest.importorskip("timm.models")
    model = timm.VisionTransformer(64, 4, num_classes=5, embed_dim=32, depth=8, num_heads=2)
    fits(share, model, classifying(randn(batch, 3, 64, 64)))


@pytest.mark.parametrize(("batch", "share"), [(16, 1 / 5), (1, 1 / 2)])
def test_swin(batch, share):
    timm = pytest.importorskip("timm.models")
    sizes = {"embed_dim": 16, "depths": (4, 4), "num_heads": (2, 2), "window_size": 4}
    model = timm.SwinTransformer(64, 2, num_classes=5, drop_path_rate=0.0, **sizes)
    fits(share, model, classifying(randn(batch, 3, 64, 64)))


@pytest.mark.parametrize("batch", [1, 2])
def test_swin_unetr(batch):
    model = pytest.importorskip("monai.networks.nets").SwinUNETR(1, 2, feature_size=12, spatial_dims=2)
    x, labels = randn(batch, 1, 128, 128), torch.randint(2, (batch, 128, 128))
    fits(1 / 2, model, lambda model: F.cross_entropy(model(x), labels).backward())


@pytest.mark.parametrize(("batch", "share"), [(8, 1 / 4), (1, 1 / 2)])
def test_a_diffusers_unet(batch, share):
    model = pytest.importorskip("diffusers").UNet2DModel(
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        norm_num_groups=4,
    )
    x, times = randn(batch, 3, 32, 32), torch.arange(batch) * 100
    fits(share, model, lambda model: F.mse_loss(model(x, times).sample, x).backward())


@pytest.mark.parametrize("layer", ["EdgeConv", "GCNConv", "GATConv"])
def test_a_graph_network(layer):
    geometric = pytest.importorskip("torch_geometric.nn")

    def make():
        if layer == "EdgeConv":
            return geometric.EdgeConv(nn.Sequential(nn.Linear(32, 16), nn.GELU(), nn.Linear(16, 16)), "mean")
        return getattr(geometric, layer)(16, 16)

    def step(model):
        h = x
        for each in model:
            h = each(h, edges).tanh()
        h.square().mean().backward()

    x, edges = randn(128, 16), torch.randint(128, (2, 8192))
    fits(1 / 2, nn.ModuleList(make() for _ in range(6)), step)


def test_a_mixture_of_experts():
    class Experts(nn.ModuleList):
        def forward(self, x):
            weights, chosen = self[0](x).softmax(-1).max(-1)
            total = torch.zeros_like(x)
            for index, expert in enumerate(self[1:]):
                (rows,) = torch.where(chosen == index)
                total = total.index_add(0, rows, expert(x[rows]) * weights[rows, None])
            return x + total

        def __getitem__(self, index):
            return list(self)[index]

    def layer():
        return Experts(
            [nn.Linear(8, 3), *(nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 8)) for _ in "abc")]
        )

    x = randn(1024, 8)
    fits(1 / 3, nn.Sequential(*(layer() for _ in range(4))), lambda model: model(x).square().mean().backward())
