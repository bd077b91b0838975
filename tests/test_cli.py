import subprocess
import sys

import pytest

from wholebatch._cli.main import main


def test_the_demo(capsys):
    assert main(["demo", "--steps", "2"]) == 0
    rows = {" ".join(words[:2]): words[2:] for line in capsys.readouterr().out.splitlines() if (words := line.split())}
    assert rows["unsplit 32"][:3] == rows["Exact 1"][:3] == rows["Exact 2"][:3] == ["1", "1.000", "0.0%"]
    assert (rows["stock 2"][0], rows["accumulate 2"][0]) == ("32", "1")
    assert float(rows["accumulate 1"][1]) < 0.9
    assert float(rows["accumulate 2"][2][:-1]) < float(rows["stock 2"][2][:-1])
    assert "native" in rows["Exact 1"]


def test_a_missing_extra_is_one_line(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "wholebatch._cli.demo", raising=False)
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert main(["demo"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "pip install '.[demo]'" in line


def test_a_bad_argument(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--steps", "0"])
    assert "1 or more" in capsys.readouterr().err


def test_python_dash_m():
    result = subprocess.run([sys.executable, "-m", "wholebatch", "--version"], capture_output=True, text=True)
    assert result.stdout.startswith("wholebatch 0.")
