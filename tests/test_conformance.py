import os
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import graphdl as gd
from graphdl import conformance
from graphdl.node import OPS
from support import ROOT

EXAMPLE = ROOT / "examples" / "engine" / "counting_backend"


@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
def test_our_backends_conform(check, backend):
    check(backend)


def test_the_programs_use_every_primitive():
    x = np.ones((7, 19), "float32")
    graphs = [gd.compile(conformance.with_gradients(f)).graph(x, x) for f in conformance.PROGRAMS.values()]
    assert set(OPS) <= {node.op.name for graph in graphs for node in graph.nodes}


@pytest.mark.parametrize(
    ("fault", "failing"), [(("", ""), ""), (("np.array(values[output])", "values[output]"), "keep_their_values")]
)
def test_the_example_is_found_by_entry_point_and_judged(fault, failing, tmp_path):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    record = tmp_path / "graphdl_counting-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {project['name']}\nVersion: 1.0\n")
    points = [f"{name} = {target}" for name, target in project["entry-points"]["graphdl.backends"].items()]
    (record / "entry_points.txt").write_text("\n".join(["[graphdl.backends]", *points]))
    (tmp_path / "graphdl_counting.py").write_text((EXAMPLE / "graphdl_counting.py").read_text().replace(*fault))
    command = [sys.executable, "-m", "graphdl.conformance", "counting"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.returncode == bool(failing), done.stdout + done.stderr
    assert failing in done.stdout
    assert done.stdout.endswith(f" passed, {int(bool(failing))} failed\n")
