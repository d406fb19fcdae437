"""The code in the docs runs and prints what its comments show. Each example runs in its quick mode."""

import doctest
import os
import re
import subprocess
import sys
import tomllib

import pytest

from support import ROOT

PAGES = [ROOT / name / "README.md" for name in ("", "examples", "benchmarks")] + sorted((ROOT / "docs").rglob("*.md"))
EXAMPLES = [
    path
    for path in sorted((ROOT / "examples").glob("*/*.py"))
    if "argparse" in path.read_text() or "__main__" in path.read_text()
]

SHOWN = re.compile(r"^(?P<call> *print\(.*?)\)  # (?P<value>.*?)(: .*)?$", flags=re.M)
"""A comment after `print` shows its output, in which `...` stands for any text. Words may follow a colon."""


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


def wrongly_shown(program, folder):
    """Runs a program, and gives the pairs of a shown and a printed value that differ."""

    def into_its_own_file(match):
        return f"{match['call']}, file=open('printed-{match.start()}', 'w'), flush=True)"

    (folder / "page.py").write_text(SHOWN.sub(into_its_own_file, program))
    run("page.py", folder=folder)
    pairs = [(x["value"], (folder / f"printed-{x.start()}").read_text().strip()) for x in SHOWN.finditer(program)]
    agree = doctest.OutputChecker().check_output
    return [pair for pair in pairs if not agree(*pair, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)]


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page)], ids=lambda page: page.name)
def test_a_page_prints_what_it_shows(page, tmp_path):
    assert wrongly_shown(program_of(page), tmp_path) == []


def test_a_wrong_comment_is_noticed(tmp_path):
    program = "print([5.0], 1)  # [5.0] 1: words\nprint(12)  # 1\nprint('a b c')  # a ...\nprint(3)  # 4: words\n"
    assert wrongly_shown(program, tmp_path) == [("1", "12"), ("4", "3")]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
@pytest.mark.slow
def test_an_example_runs(example, tmp_path):
    source = example.read_text()
    smaller = ["--rows", "3000"] if '"--rows"' in source else []
    assert run(example, *["--quick"] * ("--quick" in source), *smaller, folder=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_manuals_index_lists_every_page():
    docs = ROOT / "docs"
    listed = set(re.findall(r"\]\(([^)#]+)", (docs / "README.md").read_text()))
    assert {page.relative_to(docs).as_posix() for page in docs.glob("*/*.md")} - listed == set()


@pytest.mark.parametrize("folder", ["examples", "benchmarks"])
def test_an_index_lists_exactly_the_scripts_of_its_folder(folder):
    listed = set(re.findall(r"`(\w+\.py)`", (ROOT / folder / "README.md").read_text()))
    assert listed == {path.name for path in (ROOT / folder).glob("*/*.py")}


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = [
        path.parent.relative_to(ROOT)
        for top in ("graphdl", "backends", "models")
        for path in (ROOT / top).rglob("__init__.py")
    ]
    assert set(listed) == {".".join(("graphdl",) * (x.parts[0] != "graphdl") + x.parts) for x in folders}
