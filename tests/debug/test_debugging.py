import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.sparse

import graphdl as gd
from graphdl import nn, optim


def line_of(error):
    with open(__file__) as file:
        return file.readlines()[int(str(error.value).rpartition(":")[2]) - 1]


def training_step(seen):
    gd.random.seed(0)
    net = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.3))
    opt = optim.SGD(net.parameters(), lr=0.1)

    @gd.compile
    def step(x, scale):
        loss = gd.sum(net(x) ** 2) * scale
        seen.append(type(x))
        loss.backward()
        opt.step()
        return {"loss": loss}

    return step


@pytest.mark.parametrize("sparse", [False, True])
def test_without_compilation_python_runs_at_every_step_and_agrees(sparse):
    xs = np.random.default_rng(0).normal(size=(5, 2, 4))
    batches = gd.SparseMatrix.stack([scipy.sparse.csr_array(x) for x in xs]) if sparse else xs
    step = training_step([])
    expected = step.scan(batches, 0.5)["loss"], step(xs[0], scale=0.5)["loss"]
    step = training_step(seen := [])
    with gd.no_compile():
        actual = step.scan(batches, 0.5)["loss"], step(xs[0], scale=0.5)["loss"]
    assert seen == [gd.SparseMatrix if sparse else gd.Tensor] * 5 + [gd.Tensor] and step.compilations == 0
    for got, wanted in zip(actual, expected):
        np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-5, strict=True)


def test_the_environment_turns_compilation_off():
    program = "import graphdl as gd; print(gd.compile(lambda x: 1 if x > 0 else 2)(gd.tensor(3.0)))"
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"GRAPHDL_NO_COMPILE": "1"}, capture_output=True
    )
    assert done.stdout.strip() == b"1"


def test_a_nan_is_found_at_its_line_inside_a_compiled_function():
    @gd.compile
    def f(x):
        y = x - 2
        z = gd.log(y)
        return z + 1

    with pytest.raises(FloatingPointError, match=r"NaN.*between -1 and 1") as error, gd.stop_at_non_finite():
        f(np.array([1.0, 3.0]))
    assert "gd.log" in line_of(error)
    assert np.isnan(f(np.array([1.0])).item())


def test_a_bad_gradient_names_the_forward_line():
    w = gd.Variable([0.0, 1.0])
    with (
        pytest.raises(FloatingPointError, match="gradient of sqrt holds an infinity") as error,
        gd.stop_at_non_finite(),
    ):
        root = gd.sqrt(w)
        gd.sum(root * 2).backward()
    assert "gd.sqrt" in line_of(error) and w.grad is None


def test_masks_and_safe_formulas_raise_no_alarm():
    w = gd.Variable([[0.0, 0.0, 0.0]])
    with gd.stop_at_non_finite():
        masked = gd.where(np.array([True, True, False]), w, -np.inf)
        (gd.logsumexp(masked) + gd.std(w) + nn.cross_entropy(masked, [0]) + gd.sum(gd.softplus(w + 900))).backward()
    np.testing.assert_allclose(w.grad.numpy(), [[1, 2, 1]])


def test_the_generated_code_can_be_read():
    step = training_step([])
    assert "llvm.fmuladd" in step.code(np.ones((8, 4)), 1.0) and step.compilations == 0


def test_a_picture_shows_shapes_the_backward_pass_and_kernels():
    graph = training_step([]).graph(np.ones((8, 4), "float32"), 1.0)
    dot = graph.to_dot()
    products = [line for line in dot.splitlines() if "matmul" in line]
    assert "float32[8, 3]" in products[0] and "#ffffff" in products[0]
    assert "float32[4, 3]" in products[1] and "#fee2e2" in products[1]
    assert "cluster" in dot and "cluster" not in graph.to_dot("numpy")


def test_the_tape_behind_a_tensor_is_drawn(tmp_path):
    w = gd.Variable(np.ones(3))
    gd.sum(gd.tanh(w * w + 2)).draw(tmp_path / "tape.dot")
    dot = (tmp_path / "tape.dot").read_text()
    assert dot.count("Variable") == 1 and dot.count("n0 -> n1") == 2 and "tanh" in dot


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
@pytest.mark.parametrize("name", ['a"]; evil [label="b', "<b>x</b> &lt; \\N \\", "多 {a|b}"])
def test_names_stay_text(name, tmp_path):
    p = gd.placeholder(2, name=name)
    graph = gd.Graph([p], [p + 1])
    graph.draw(tmp_path / "graph.svg")
    assert name in [text.text for text in ElementTree.parse(tmp_path / "graph.svg").findall(".//{*}text")]
    assert graph._repr_svg_().count('class="node"') == 3


def test_a_huge_graph_is_refused():
    x = p = gd.placeholder(2)
    for _ in range(2100):
        x = gd.tanh(x)
    with pytest.raises(ValueError, match="at most 2000 nodes"):
        gd.Graph([p], [x]).to_dot()
    assert gd.Graph([p], [x])._repr_svg_() is None
