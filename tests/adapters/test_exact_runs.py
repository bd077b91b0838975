"""One `exact` block around a whole run, with validation, an EMA copy, GradScaler, workers, saving and resuming."""

import copy
import json
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import wholebatch as wb
from exact.test_models import transformers_resnet
from support.oracle import loss, network, randomised, skewed
from support.twins import Kernels

pytestmark = pytest.mark.filterwarnings("ignore")


def same_run(train, make, tmp_path):
    """`train(model, folder)` returns whatever should match, beside the model's own state."""
    model, found = make(), []
    for split in (False, True):
        twin, folder = copy.deepcopy(model), tmp_path / str(split)
        folder.mkdir()
        torch.manual_seed(0)
        with Kernels() as kernels, wb.exact(twin, 2) if split else nullcontext():
            found.append((train(twin, folder), twin.state_dict()))
        assert (max(kernels.rows["convolution_backward"]) <= 2) == split
    torch.testing.assert_close(found[1], found[0], rtol=1e-7, atol=1e-7)


DATA = torch.cat(skewed([1] * 14, 3, 2, 2))  # in batches of 6, the last is too small to split


def test_a_plain_loop(tmp_path):
    def train(model, folder):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01, 0.9), torch.amp.GradScaler("cpu", 4.0)
        average, seen = AveragedModel(model, use_buffers=True), []
        for epoch in range(3):
            for index, x in enumerate(DataLoader(DATA, 6, shuffle=True, num_workers=1)):
                total = loss(model.train()(x))
                scaler.scale(total / ((epoch, index) != (1, 1))).backward()  # one step overflows
                scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
                average.update_parameters(model)
                seen.append(total.detach())
            with torch.inference_mode():
                seen += [model.eval()(DATA), average.eval()(DATA)]
            if epoch == 0:
                torch.save([model, optimizer.state_dict()], folder / "last.pt")
            elif epoch == 1:
                saved, state = torch.load(folder / "last.pt", weights_only=False)
                model.load_state_dict(saved.state_dict()), optimizer.load_state_dict(state)
        assert b"wholebatch" not in (folder / "last.pt").read_bytes()
        return seen, scaler.get_scale()

    same_run(train, lambda: randomised(network()).double(), tmp_path)


def test_lightning(tmp_path):
    import lightning as L
    from lightning.pytorch.callbacks import WeightAveraging
    from lightning.pytorch.plugins import MixedPrecision

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = randomised(network()).double()

        def training_step(self, x):
            total = loss(self.net(x))
            self.log("loss", total, on_epoch=True)
            return total

        def validation_step(self, x):
            self.log("validation", loss(self.net(x)))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01, 0.9)

    def train(model, folder):
        for epochs in (1, 2):
            trainer = L.Trainer(
                accelerator="cpu", max_epochs=epochs, callbacks=[WeightAveraging()], logger=False,
                plugins=[MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 4.0))],
                enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
            )  # fmt: skip
            loaders = DataLoader(DATA, 6, num_workers=1), DataLoader(DATA, 7)
            trainer.fit(model, *loaders, ckpt_path=folder / "last.ckpt" if epochs > 1 else None)
            trainer.save_checkpoint(folder / "last.ckpt")
        return trainer.callback_metrics

    same_run(train, Module, tmp_path)


ROWS = [{"pixel_values": x.repeat(1, 8, 8), "labels": i % 2, "unused": 0} for i, x in enumerate(DATA[:12])]


def in_trainer(model, folder, steps=2, resume=None):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=6, optim="sgd", learning_rate=0.01, use_cpu=True,
        report_to=[], save_steps=2, eval_strategy="steps", eval_steps=1, dataloader_num_workers=1, disable_tqdm=True,
    )  # fmt: skip
    trainer = Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 4.0)
    trainer.train(resume_from_checkpoint=resume)
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


def test_transformers(tmp_path):
    def train(model, folder):
        in_trainer(model, folder)
        return in_trainer(model, folder, 4, resume=True), copy.deepcopy(model).state_dict()

    same_run(train, lambda: transformers_resnet().double(), tmp_path)


def test_transformers_saves_and_evaluates_a_model_wrapped_whole(tmp_path):
    model = transformers_resnet().double()
    exact = wb.Exact(copy.deepcopy(model), 2)
    losses = [in_trainer(each, tmp_path / name) for name, each in (("stock", model), ("exact", exact))]
    assert len(losses[0]) == 2
    torch.testing.assert_close((losses[1], exact.state_dict()), (losses[0], model.state_dict()))
    configs = [
        json.loads((tmp_path / name / "checkpoint-2" / "config.json").read_text()) for name in ("stock", "exact")
    ]
    assert configs[0] == configs[1]
    assert type(copy.deepcopy(exact)) is wb.Exact


def test_accelerate_unwraps_it():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    try:
        accelerator, x = Accelerator(cpu=True, mixed_precision="bf16"), torch.randn(5, 4)
        exact = accelerator.prepare(wb.Exact(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), 2))
        exact(x)
        torch.testing.assert_close(accelerator.unwrap_model(exact, keep_fp32_wrapper=False)(x), exact.module(x))
    finally:
        AcceleratorState._reset_state(True)
