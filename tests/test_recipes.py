"""The recipes in the manual really train, in less memory, with at most four new lines."""

import re
import runpy
import zipfile
from pathlib import Path

import pytest
import torch

import wholebatch as wb

pytestmark = pytest.mark.filterwarnings("ignore")
EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    lines = (EXAMPLES / name).read_text().splitlines()
    new = [line for line in lines if line.endswith("# new")]
    assert len(new) <= 4
    assert all(line in new for line in lines if re.search(r"\bwb\b(?!\.explain)", line))
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def is_split(model):
    report = wb.explain(model)
    return 0 < report.peak_bytes <= 0.6 * report.unsplit_bytes


@pytest.mark.parametrize("name", ["detection.py", "runner.py", "simclr.py", "trainer.py", "conformer.py"])
def test_the_loss_falls(name, tmp_path, monkeypatch, capsys):
    found = run(name, tmp_path, monkeypatch)
    losses = list(map(float, re.findall(r"^loss (\S+)$", capsys.readouterr().out, re.MULTILINE)))
    assert losses[-1] < 0.9 * losses[0]
    assert is_split(found["runner"].model if "runner" in found else found["model"])


def test_ultralytics_keeps_its_ema_and_saves_a_checkpoint_of_its_own(tmp_path, monkeypatch):
    trainer = run("yolo.py", tmp_path, monkeypatch)["model"].trainer
    assert is_split(trainer.model)
    assert trainer.ema.updates == trainer.model.model[0].bn.num_batches_tracked == 3
    with zipfile.ZipFile(trainer.last) as archive:
        assert not any(b"wholebatch" in archive.read(name) for name in archive.namelist() if name.endswith(".pkl"))
    assert torch.load(trainer.last, weights_only=False)["model"].model[0].bn.running_mean.any()
