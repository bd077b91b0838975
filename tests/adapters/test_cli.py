import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

import wholebatch as wb
from wholebatch._cli.main import main


def test_the_demo():
    """In a process of its own, since it limits that one's memory."""
    result = subprocess.run([sys.executable, "-m", "wholebatch", "demo"], capture_output=True, text=True, check=True)
    assert "out of memory" in result.stdout
    assert int(re.search(r"peak memory .*\((\d+)%\)", result.stdout)[1]) <= 25
    assert float(re.search(r"by (\S+) of their size", result.stdout)[1]) < 1e-8
    assert int(re.search(r"differs by (\d+)%", result.stdout)[1]) > 10


def test_a_missing_extra_is_one_line(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert main(["plan", "torchvision:resnet18", "--plot", "plot.png"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "pip install '.[plot]'" in line


def test_a_bad_argument(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--steps", "0"])
    assert "1 or more" in capsys.readouterr().err


def test_python_dash_m():
    result = subprocess.run([sys.executable, "-m", "wholebatch", "--version"], capture_output=True, text=True)
    assert result.stdout.startswith("wholebatch 0.")


FACTORIES = r"""
import os, signal, socket, torch
from torch import nn

def odd():
    print("noise")
    model = nn.Sequential(nn.LazyConv2d(4, 1))
    model.add_module("[red]$\\bad{$\x1b<b>", nn.BatchNorm2d(4))
    return model.extend([nn.Tanh(), nn.Dropout()])

class Small(nn.BatchNorm1d):
    def forward(self, x):
        if len(x) > 2 and type(x) is torch.Tensor:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(x).tanh()

def deep():
    print("noise")
    layers = (part for _ in range(9) for part in (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Dropout(), nn.ReLU()))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))

class Reads(nn.Linear):
    def forward(self, x):
        return (y := super().forward(x)) / y.max().item()

def reads():
    return nn.Sequential(Reads(3, 3))

def downloads():
    socket.getaddrinfo("localhost", 80)

def small():
    return nn.Sequential(nn.Linear(3, 4), Small(4), nn.RReLU())
"""


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("factories")
def test_compare_as_json_with_a_plot(capfd, tmp_path):
    assert main(["compare", "factories:odd", "--batch", "8", "--input", "3x2x2", "--json", "--plot", "plot.svg"]) == 0
    result = json.loads(capfd.readouterr().out)
    rows = {row["method"]: row for row in result["results"]}
    assert not result["random"]
    assert rows["Exact"]["spilled_bytes"] > rows["accumulate"]["spilled_bytes"] == 0
    assert rows["Exact"]["gradient_agreement"] > 0.9999 > rows["accumulate"]["gradient_agreement"]
    assert rows["accumulate"]["statistics_error"] < 1e-6 < 0.01 < rows["plain accumulation"]["statistics_error"]
    assert list(rows["Exact"]["error_by_layer"]) == ["[red]$\\bad{$\x1b<b>"]
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")


@pytest.mark.usefixtures("factories")
def test_compare_when_the_unsplit_batch_does_not_fit(capfd):
    assert main(["compare", "factories:small", "--batch", "8", "--input", "3"]) == 0
    out = capfd.readouterr().out
    assert "unsplit: does not fit in memory" in out
    assert "against the Exact step" in out
    assert out.count("MiB") == 3
    assert "draws random numbers" in out


@pytest.mark.usefixtures("factories")
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["resnet\x1b[2J\n"], "MODEL must be"),
        (["factories:missing"], "cannot build factories:missing"),
        (["factories:small", "--batch", "2", "--input", "5"], "fails on input of shape (2, 5)"),
        (["factories:small", "--microbatch", "99"], "larger than"),
        (["factories:small", "--device", "abacus"], "--device abacus"),
        (["factories:small", "--plot", "nowhere/plot.png"], "--plot"),
    ],
)
def test_compare_fails_in_one_line(capfd, arguments, words):
    assert main(["compare", *arguments]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert words in line
    assert "\x1b" not in line


@pytest.mark.usefixtures("factories")
def test_compare_with_a_budget(capfd):
    assert main(["compare", "factories:deep", "--input", "3x16x16", "--memory", "30%", "--json"]) == 0
    *_, exact = json.loads(capfd.readouterr().out)["results"]
    assert exact["gradient_agreement"] > 0.9999
    assert exact["spilled_bytes"] == 0
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "factories:deep", "--memory", "8"])
    assert "8 GiB" in capfd.readouterr().err


@pytest.mark.usefixtures("factories")
def test_plan_makes_no_batch(capfd, tmp_path):
    arguments = ["plan", "factories:deep", "--batch", "4096", "--input", "3x4096x4096"]  # 768 GiB of input
    assert main([*arguments, "--json", "--plot", "plot.svg"]) == 0
    result = json.loads(capfd.readouterr().out)
    ratios = [row["flops_ratio"] for row in result["budgets"]]
    assert ratios[0] == 1 <= ratios[1] < ratios[-1]
    assert result["budgets"][-1]["budget_bytes"] == result["least_bytes"] < result["unsplit_bytes"] / 8
    assert all(row["peak_bytes"] <= row["budget_bytes"] for row in result["budgets"])
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")


@pytest.mark.usefixtures("factories")
def test_the_least_budget_that_plan_gives_works(capfd):
    assert main(["plan", "factories:deep", "--input", "(3, 16, 16)"]) == 0
    least = re.search(r"least budget that works is (.*?B)", capfd.readouterr().out)[1]
    model = wb.Exact(sys.modules["factories"].deep(), memory=least)
    model(torch.randn(32, 3, 16, 16)).sum().backward()
    assert wb.explain(model).peak_bytes < wb.explain(model).unsplit_bytes / 4


@pytest.mark.usefixtures("factories")
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["factories:missing"], "cannot build"),
        (["factories:small", "--input", "5"], "fails on input of shape (32, 5)"),
        (["factories:smal"], "Did you mean small"),
        (["torchvision:resnet51"], "Did you mean resnet50"),
        (["resnet50"], "MODEL must be"),
        (["nowhere:model"], "no module nowhere"),
        (["transformers:meta-llama/Llama-2-7b"], "Nothing is downloaded"),
        (["transformers:factories.py"], "cannot read factories.py"),
        (["factories:downloads"], "it would download something"),
        (["factories:deep", "--gpu", "4095"], "no card is known as '4095'"),
        (["factories:deep", "--gpu", "A100"], "'A100 40GB' or 'A100 80GB'"),
        (["factories:reads", "--input", "3"], "needs a tensor's values in layer '0'"),
    ],
)
def test_plan_fails_in_one_line(capfd, arguments, words):
    assert main(["plan", *arguments]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert words in line


def test_env(capsys):
    assert main(["env"]) == 0
    assert "native (" in capsys.readouterr().out
    wb.set_backend("portable")
    main(["env"])
    assert "off: the portable back end was chosen" in capsys.readouterr().out
