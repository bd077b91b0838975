"""The examples, and every complete program in the manual, run."""

import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import wholebatch as wb

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = [
    pytest.param(code, id=f"{page.name}-{i}")
    for page in PAGES
    for i, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.DOTALL))
]
FRAGMENTS = [
    pytest.param(code, id=f"{page.name}-{i}")
    for page in PAGES
    for i, code in enumerate(re.findall(r"```python\n(?!import )(.*?)```", page.read_text(), re.DOTALL))
]
PUBLIC = [f"wholebatch.{name}" for name in wb.__all__ if name != "compat"]
PUBLIC += [f"wholebatch.compat.{name}" for name in wb.compat.__all__]
PUBLIC += [f"wholebatch.integrations.{name}.WholeBatchCallback" for name in ("lightning", "transformers")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", PUBLIC)
def test_a_public_name_is_documented_and_its_examples_run(path):
    home, _, name = path.rpartition(".")
    item = getattr(importlib.import_module(home), name)
    assert f"::: {path}\n" in (ROOT / "docs" / "api.md").read_text()
    if inspect.isfunction(item):
        signature = inspect.signature(item)
        assert all(f"    {parameter}: " in item.__doc__ for parameter in signature.parameters)
        assert ("Returns:" in item.__doc__) == (signature.return_annotation not in (None, "None"))
    found = doctest.DocTestFinder().find(item, module=False, globs={"torch": torch, "nn": nn, "wb": wb})
    failed, attempted = map(sum, zip(*map(doctest.DocTestRunner().run, found), strict=True))
    assert attempted > failed == 0


def test_each_recipe_in_the_manual_is_the_marked_part_of_its_program():
    page = (ROOT / "docs" / "recipes.md").read_text()
    recipes = re.findall(r"\(\.\./(examples/\w+\.py)\)\.\n\n```py\n(.*?)```", page, re.DOTALL)
    assert len(recipes) == page.count("```py") > 0
    for file, code in recipes:
        assert f"[start:recipe]\n{code}# --8<-- [end:recipe]" in (ROOT / file).read_text(), file


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("code", FRAGMENTS)
def test_a_fragment_in_the_manual(code, tmp_path, monkeypatch):
    """It is given whatever it takes for granted."""
    import accelerate
    import lightning
    import transformers

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

        def forward(self, x, labels=None):
            y = self.net(x)
            return y if labels is None else transformers.modeling_outputs.MaskedLMOutput(y.sin().mean(), y)

        def training_step(self, batch):
            self.trainer.should_stop = True
            return self(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    monkeypatch.chdir(tmp_path)
    accelerate.state.AcceleratorState._reset_state(True)
    model, data = Model(), [{"x": x, "labels": 0} for x in torch.randn(16, 4)]
    names = {"wb": wb, "L": lightning, "Trainer": transformers.Trainer, "model": model, "x": torch.randn(8, 4)}
    names |= {"data": data, "loader": torch.utils.data.DataLoader(data, 2), "optimizer": model.configure_optimizers()}
    names |= {"args": transformers.TrainingArguments(".", max_steps=1, report_to=[], use_cpu=True)}
    try:
        exec(code, names | {"accelerator": accelerate.Accelerator(cpu=True, gradient_accumulation_steps=8)})
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert model.net[1].num_batches_tracked == 1 or model.net[1].sync == "full"


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_in_the_manual(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "assert " in code
    exec(code, {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\(([^):#]+)[)#]", prose):
        assert (page.parent / target).exists(), target


@pytest.mark.parametrize("example", ["ddp.py", "pipeline.py"])
def test_a_torchrun_example(example):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", ROOT / "examples" / example]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert re.search(r"step 5: .*updates 5", result.stdout)
