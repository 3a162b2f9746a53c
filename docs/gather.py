"""Copy the site's pages into build/docs. They link as they lie in the repository, so this brings
the README, the changelog, the contributors' guide and the examples along."""

import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ROOT / "build" / "docs"


def write(name: str, text: str) -> None:
    (PAGES / name).parent.mkdir(parents=True, exist_ok=True)
    (PAGES / name).write_text(text, "utf-8")


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    shutil.copytree(ROOT / "docs/plots", PAGES / "plots")
    for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md"):
        text = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        write(name.replace("README", "index"), text)
    for page in ROOT.glob("docs/*.md"):
        text = page.read_text("utf-8")
        write(page.name, re.sub(r"\]\(\.\./(examples/[^)]+\.py)\)", r"](\1.md)", text))
    for example in ROOT.glob("examples/**/*.py"):
        name = example.relative_to(ROOT).as_posix()
        write(f"{name}.md", f"# {name}\n\n````python\n{example.read_text('utf-8')}````\n")
