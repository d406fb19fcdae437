"""The code in the docs runs as printed, and so does each example's quick mode."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    path
    for path in sorted((ROOT / "examples").glob("*.py"))
    if "argparse" in path.read_text() or "__main__" in path.read_text()
]


def program_of(page):
    """A page's blocks, as one program. A block that needs a download, a cluster or a GPU is marked `no-run`."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.M | re.S))


def run(script, *arguments, folder):
    # An empty data folder and a proxy that refuses make sure that nothing is downloaded.
    closed = {"GRAPHDL_DATA": str(folder), "https_proxy": "http://127.0.0.1:1", "http_proxy": "http://127.0.0.1:1"}
    environment = os.environ | closed | {"MPLBACKEND": "Agg", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, script, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page)], ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(program_of(page))
    run("page.py", folder=tmp_path)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    source = example.read_text()
    smaller = ["--rows", "3000"] if '"--rows"' in source else []
    assert run(example, *["--quick"] * ("--quick" in source), *smaller, folder=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [
        path.parent.relative_to(ROOT)
        for top in ("graphdl", "backends", "models")
        for path in (ROOT / top).rglob("__init__.py")
    ]
    assert set(listed) == {".".join(("graphdl",) * (x.parts[0] != "graphdl") + x.parts) for x in folders}
