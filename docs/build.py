"""Builds the site, strictly. The README, the changelog and the examples are brought in first, so that links work both
there and in a checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = ROOT / "build" / "manual"

shutil.rmtree(PAGES, ignore_errors=True)
shutil.copytree(ROOT / "docs", PAGES, ignore=shutil.ignore_patterns("*.py", "__pycache__"))
shutil.copytree(ROOT / "examples", PAGES / "examples", ignore=shutil.ignore_patterns("__pycache__"))
shutil.copy(ROOT / "CHANGELOG.md", PAGES)
(PAGES / "index.md").write_text((ROOT / "README.md").read_text("utf-8").replace("](docs/", "]("), "utf-8")
for page in PAGES.glob("*.md"):
    page.write_text(re.sub(r"\]\(\.\./(?=examples/|CHANGELOG)", "](", page.read_text("utf-8")), "utf-8")
sys.exit(subprocess.run([sys.executable, "-m", "zensical", "build", "--strict", "--clean"], cwd=ROOT).returncode)
