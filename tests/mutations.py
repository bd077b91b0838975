"""Checks that the tests can fail: breaks the arithmetic in a copy of the package, one place at a time.

python tests/mutations.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
MUTATIONS = {
    "the merge rule": (
        "_kernels/moments.py",
        ".addcmul_(counts, (means - mean).square_())",
        "",
        "batchnorm/test_window.py",
    ),
    "the Bessel correction": (
        "_kernels/moments.py",
        "((count - 1).clamp(min=1))",
        "(count.clamp(min=1))",
        "batchnorm/test_window.py",
    ),
    "the replay flag": ("_batchnorm/tracker.py", " or internals.is_replaying()", "", "batchnorm/test_checkpointing.py"),
    "Exact's gradient correction": (
        "_exact/backward.py",
        "(sum_dy, sum_dy_xhat))",
        "(sum_dy, 0 * sum_dy))",
        "exact/test_steps.py",
    ),
}


def caught(file, right, wrong, tests):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(shutil.copytree(ROOT / "src" / "wholebatch", Path(folder, "wholebatch")), file)
        assert source.read_text().count(right) == 1, f"{file} no longer holds {right!r}"
        source.write_text(source.read_text().replace(right, wrong))
        command = [sys.executable, "-m", "pytest", "-xq", ROOT / "tests" / tests]
        result = subprocess.run(command, env={**os.environ, "PYTHONPATH": folder}, capture_output=True, text=True)
    return result.returncode == 1 and "AssertionError" in result.stdout


if __name__ == "__main__":
    results = {name: caught(*mutation) for name, mutation in MUTATIONS.items()}
    for name, result in results.items():
        print(f"{name}: {'caught' if result else 'MISSED'}")
    sys.exit(not all(results.values()))
