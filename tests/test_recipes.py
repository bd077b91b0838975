"""The recipes in the manual really train, with at most four new lines, and end where the same trainer does without
them."""

import re
import zipfile
from pathlib import Path

import pytest
import torch

import wholebatch as wb
from support.twins import microbatches

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLES = Path(__file__).parent.parent / "examples"


def source(name):
    text = (EXAMPLES / f"{name}.py").read_text()
    new = [line for line in text.splitlines() if line.endswith("# new")]
    assert len(new) <= 4
    assert all(line in new for line in text.splitlines() if re.search(r"\bwb\.(?!explain)|WholeBatch", line))
    return text


def run(text, names=None):
    exec(text, names := names or {"__name__": "__main__"})
    return names


def edited(text, edits):
    for old, new in edits.items():
        assert old in text, old
        text = text.replace(old, new)
    return text


@pytest.mark.parametrize(
    "name", ["detection", "runner", "simclr", "trainer", "conformer", "lora", "sentences", "volumes"]
)
def test_the_loss_falls(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run(source(name))
    printed = capsys.readouterr().out
    losses = list(map(float, re.findall(r"^loss (\S+)$", printed, re.MULTILINE)))
    assert losses[-1] < 0.9 * losses[0]
    assert 0 < int(re.search(r"peak memory .*\((\d+)%\)", printed)[1]) <= 60


def test_ultralytics_keeps_its_ema_and_saves_a_checkpoint_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with microbatches(or_whole=True) as parts:
        trainer = run(source("yolo"))["model"].trainer
    assert parts
    assert 0 < (report := wb.explain(trainer.model)).peak_bytes <= report.unsplit_bytes / 2
    assert trainer.ema.updates == trainer.model.model[0].bn.num_batches_tracked == 3
    with zipfile.ZipFile(trainer.last) as archive:
        assert not any(b"wholebatch" in archive.read(name) for name in archive.namelist() if name.endswith(".pkl"))
    assert torch.load(trainer.last, weights_only=False)["model"].model[0].bn.running_mean.any()


# For each recipe: edits that make its first run validate and save, edits that make a second resume, and the trained
# model.
def by_trainer(**more):
    saves = {"max_steps=5,": 'max_steps=4, eval_strategy="steps", eval_steps=2, save_steps=2,', **more}
    resumes = {"trainer.train()": 'trainer.train(first + "/checkpoint-2")'}
    return saves | {"trainer.train()": "trainer.train(); first = arguments.output_dir"}, saves | resumes, "model"


def by_hand(steps, validation, **more):
    saves = f"    with torch.no_grad():\n        model.eval(){validation}\n"
    saves += "    torch.save([model.state_dict(), optimizer.state_dict()], 'saved')\n"
    loads = "[each.load_state_dict(state) for each, state in zip((model, optimizer), torch.load('saved'))]\n"
    shorter = {f"range({steps})": "range(2)", **more}
    return shorter | {"# --8<-- [end": saves + "# --8<-- [end"}, shorter | {"\nwith ": f"\n{loads}with "}, "model"


SIMCLR = "trainer.fit(model, DataLoader(images, batch_size=32))"
BOTH = "trainer.fit(model, *[DataLoader(images, 32)] * 2"
RUNNER = 'train_cfg={"by_epoch": True, "max_epochs": 3},'
VALIDATES = (
    'val_dataloader=DataLoader(data, 16), val_cfg={}, val_evaluator=[], train_cfg={"by_epoch": True, "max_epochs": '
)
YOLO = "plots=False)"
RESUMED = {
    "trainer": by_trainer(),
    "lora": by_trainer(),
    "sentences": by_trainer(),
    "detection": by_hand(4, "(images)", **{"model(images, targets)": "model(images[:4], targets[:4])", "0.25": "0.5"}),
    "conformer": by_hand(5, "(sounds)"),
    "volumes": by_hand(4, "(volume)"),
    "simclr": (
        {"max_epochs=3": "max_epochs=1", SIMCLR: BOTH + "); first = trainer"},
        {
            "max_epochs=3": "max_epochs=2",
            SIMCLR: BOTH + ", ckpt_path=first.checkpoint_callback.best_model_path)",
        },
        "model",
    ),
    "runner": (
        {RUNNER: VALIDATES + "1},", "# --8<-- [end": "first = runner.work_dir\n# --8<-- [end"},
        {RUNNER: VALIDATES + '2}, resume=True, load_from=first + "/epoch_1.pth",'},
        "runner.model",
    ),
    "yolo": (
        {"epochs=3": "epochs=3, save_period=1", YOLO: YOLO + "; first = model.trainer.wdir / 'epoch0.pt'"},
        {'YOLO("yolo11n.yaml")': "YOLO(first)", YOLO: "plots=False, resume=True)"},
        "model.trainer.model",
    ),
}
# Dropout draws other numbers in a step that is split, and Ultralytics makes its pictures float32.
SETUP = {
    "conformer": {
        "layerdrop=0.0,": "layerdrop=0.0, **{x: 0.0 for x in Wav2Vec2ConformerConfig().to_dict() if 'dropout' in x},"
    },
    "runner": {
        "loss = F.cross": 'if mode == "predict":\n            return [{}] * len(images)\n        loss = F.cross'
    },
}


@pytest.fixture
def in_float64(monkeypatch):
    """Trainers and models that cast to float32 would round away the agreement."""
    torch.set_default_dtype(torch.float64)
    monkeypatch.setattr(torch.Tensor, "float", torch.Tensor.double)
    monkeypatch.setattr(torch.nn.Module, "float", torch.nn.Module.double)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # mmengine's checkpoints hold its own classes
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("name", RESUMED)
def test_it_ends_where_its_trainer_does_alone_through_validation_and_a_resume(name, tmp_path, monkeypatch):
    saves, resumes, trained = RESUMED[name]
    setup, recipe = re.fullmatch(r"(.*)(# --8<-- \[start.*# --8<-- \[end).*", source(name), re.DOTALL).groups()
    found = []
    for is_ours in (False, True):
        (folder := tmp_path / str(is_ours)).mkdir()
        monkeypatch.chdir(folder)
        torch.manual_seed(0)
        names = run(edited(setup, SETUP.get(name, {})) + "from contextlib import nullcontext")
        for edits in (saves, resumes):
            text = edited(recipe, edits)
            if not is_ours:
                text = re.sub(r"with wb\.exact\(.*", "with nullcontext():", text)
                text = re.sub(r"\[WholeBatchCallback.*", "[]", text)
                text = re.sub(r".*add_callback.*", "", text)
            with microbatches() as parts:
                run(text, names)
            assert bool(parts) == is_ours
        found.append(eval(trained, names).state_dict())
    tolerance = 1e-4 if name == "lora" else 1e-6  # Llama computes its norms in float32 whatever its dtype
    torch.testing.assert_close(found[1], found[0], rtol=tolerance, atol=tolerance)
