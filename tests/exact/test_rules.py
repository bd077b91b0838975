"""Runs the sweep of PyTorch's operator database, which fails if any case is wrong or any rule is never used."""

import subprocess
import sys
from pathlib import Path

import pytest

SWEEP = [sys.executable, Path(__file__).with_name("sweep.py")]
OPTIONS = {
    "float64": ["--samples", "12"],
    "16-bit statistics": ["--dtype", "bfloat16", "--only", "norm"],
    "one sample": ["--one-sample", "--samples", "4"],
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_every_rule_against_stock(options):
    result = subprocess.run([*SWEEP, *options], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
