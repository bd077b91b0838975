"""Brings the README, the changelog and the examples into the site, so that links work both there and in a checkout."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    files.append(File.generated(config, "CHANGELOG.md", abs_src_path=str(ROOT / "CHANGELOG.md")))
    for path in (ROOT / "examples").glob("*.py"):
        files.append(File.generated(config, f"examples/{path.stem}.txt", abs_src_path=str(path)))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\(\.\./(examples/\w+)\.py\)", r"](\1.txt)", markdown).replace("](../CHANGELOG", "](CHANGELOG")
