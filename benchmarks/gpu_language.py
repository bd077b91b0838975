"""Steps with no BatchNorm or only one sample, and what users would do by hand to fit them. See gpu_figures.py."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import wholebatch as wb
from nullgpu.measure import MIB, measured
from wholebatch._exact.run.ledger import ledger_of

LLAMA = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
}


def causal(family, shape, **sizes):
    import transformers

    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    return model, torch.zeros(shape, dtype=torch.long), lambda ids: model(ids, labels=ids, use_cache=False).loss


def segresnet(side):
    from monai.networks.nets import SegResNet

    model, labels = SegResNet(init_filters=32, out_channels=4), torch.zeros(1, side, side, side, dtype=torch.long)
    return model, torch.empty(1, 1, side, side, side), lambda x: F.cross_entropy(model(x), labels)


def unet(shape):
    from monai.networks.nets import BasicUNet

    model, labels = BasicUNet(3, 1, 4), torch.zeros(shape, dtype=torch.long)
    return model, torch.empty(shape).unsqueeze(1).clone(), lambda x: F.cross_entropy(model(x), labels[: len(x)])


def classifier(name, batch, side, layout=torch.contiguous_format):
    import torchvision

    model, labels = torchvision.models.get_model(name).to(memory_format=layout), torch.zeros(batch, dtype=torch.long)
    x = torch.empty(batch, 3, side, side, memory_format=layout)
    return model, x, lambda x: F.cross_entropy(model(x), labels[: len(x)])


STEPS = {  # each with the class that a user would checkpoint
    "llama": (partial(causal, "llama", (16, 2048), **LLAMA), "LlamaDecoderLayer"),
    "llama-long": (partial(causal, "llama", (1, 16384), **LLAMA), "LlamaDecoderLayer"),
    "gpt2": (partial(causal, "gpt2", (32, 1024)), "GPT2Block"),
    "segresnet": (partial(segresnet, 160), "ResBlock"),
    "unet": (partial(unet, (2, 128, 128, 128)), "TwoConv"),
    "resnet50-512": (partial(classifier, "resnet50", 512, 224, torch.channels_last), "Bottleneck"),
}


def comparing(make):
    """A model and its batch, and a function that measures its step."""
    with torch.device("cuda"):
        model, batch, loss = make()

    def step(memory=None, samples=None):
        with wb.exact(model, memory=memory * MIB) if memory else nullcontext():
            for part in batch.split(samples or len(batch)):
                with torch.autocast("cuda", torch.bfloat16):
                    total = loss(part)
                total.backward()
        model.zero_grad()

    def figures(**how):
        try:
            found = measured(model, partial(step, **how), warm=3, steps=2)
        except wb.WholebatchError as error:
            return {"refused": str(error)}
        return {
            name: found[name]
            for name in ("step_ms", "device_ms", "host_ms", "allocated_mib", "reserved_mib", "sent_gb", "warm_s")
        }

    torch.ones(8, 8, device="cuda", requires_grad=True).matrix_power(2).sum().backward()  # cuBLAS takes its workspaces
    return model.train(), batch, figures


def tiles(key):
    """`exact` in a share of what stock allocates, or in so many MiB for a step that no card here could hold."""
    make = STEPS[key.partition("/")[0]][0] if "/" in key else partial(classifier, "resnet34", 1, 16384)
    model, _, figures = comparing(make)
    stock = figures() if "/" in key else None
    budget = stock["allocated_mib"] // int(key.partition("/")[2]) if stock else 8192
    if "refused" in (found := figures(memory=budget)):
        raise SystemExit(found["refused"])
    report = wb.explain(model)
    pinned = sum(arena.nbytes for arena in ledger_of(model).arenas.values())
    about = {
        "budget_mib": budget,
        "tiles": report.tiles,
        "halo_ratio": round(report.halo_ratio, 3),
        "host_mib": pinned // MIB,
    }
    return {"stock": stock, **found, **about, "flops_ratio": round(report.flops_ratio, 2)}


def by_hand(key):
    """Stock; each way by hand, and `exact` in the memory that it reserves; `exact` in a tenth; and Liger Kernel."""
    make, block_class = STEPS[key]
    model, batch, figures = comparing(make)
    figures()
    found, blocks = {"stock": figures()}, [x for x in model.modules() if type(x).__name__ == block_class]
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    found["checkpointing"] = figures()
    for block in blocks:
        del block.forward
    if len(batch) > 1 and not any(isinstance(x, torch.nn.BatchNorm2d) for x in model.modules()):
        found["accumulation"] = figures(samples=1)
    budgets = {name: found[name]["reserved_mib"] for name in found if name != "stock"}
    budgets["a quarter"] = found["stock"]["reserved_mib"] // 4
    budgets["a tenth"] = found["stock"]["reserved_mib"] // 10
    for name, budget in budgets.items():
        found[f"exact in {name}"] = figures(memory=budget) | {"budget_mib": budget}
    if key.startswith("llama"):  # last, since it patches the model and transformers for good
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
        found["liger"] = figures()
    return found
