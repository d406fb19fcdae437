"""jvp, jacobian and hessian against formulas."""

import numpy as np
import pytest

import graphdl as gd
from support.transforms import assert_close

pytestmark = pytest.mark.cuda_host

RNG = np.random.default_rng(0)
A, X, V = RNG.normal(size=(2, 3)), RNG.normal(size=3), RNG.normal(size=3)


def test_jvp_of_containers(run):
    def function(p, scale):
        return {"y": gd.sin(A @ p["x"]) * scale, "count": gd.argmax(p["x"]), "fixed": gd.ones(2)}, "aux"

    out, tangent, aux = run(lambda x, v: gd.jvp(function, ({"x": x}, 2.0), ({"x": v}, 0.5), has_aux=True))(X, V)
    assert_close(out["y"], 2 * np.sin(A @ X))
    assert_close(tangent["y"], 2 * np.cos(A @ X) * (A @ V) + 0.5 * np.sin(A @ X))
    assert (tangent["count"].item(), tangent["fixed"].tolist(), aux) == (0, [0, 0], "aux")


def test_jvp_keeps_an_infinite_slope_out_of_other_directions(run):
    tangent = run(lambda x, v: gd.jvp(gd.sqrt, (x,), (v,))[1])(np.array([0.0, 0.0, 4.0]), np.array([0.0, 1.0, 1.0]))
    assert tangent.tolist() == [0, np.inf, 0.25]


def test_jacobian_is_nested_as_the_result_and_then_the_arguments(run):
    found = run(gd.jacobian(lambda p, x: {"y": p["a"] @ x, "s": gd.sum(x * x)}, (0, 1)))({"a": A}, X)
    assert_close(found["y"][0]["a"], np.eye(2)[:, :, None] * X)
    assert_close(found["y"][1], A)
    assert_close(found["s"][0]["a"], A * 0)
    assert_close(found["s"][1], 2 * X)


def test_hessian_with_aux(run):
    found, aux = run(gd.hessian(lambda x: (gd.sum(gd.exp(A @ x)), x * 2), has_aux=True))(X)
    assert_close(found, A.T * np.exp(A @ X) @ A)
    assert_close(aux, X * 2)


def test_the_rows_of_a_jacobian_share_the_draws(run):
    noisy = gd.rematerialize(lambda x: x * gd.random.uniform(3, dtype="float64"))
    found, y = run(gd.jacobian(lambda x: (noisy(x),) * 2, has_aux=True))(X)
    assert_close(found, np.diag(y.numpy() / X))


def test_a_variable_gets_a_gradient_through_a_jacobian(run):
    w = gd.Variable(A)
    penalty = run(lambda x: gd.sum(gd.jacobian(lambda x: w @ x)(x) ** 2))
    assert_close(gd.gradients(penalty(X), [w])[0], 2 * A)


def test_results_carry_no_gradient_unless_something_outside_has_one():
    results = [*gd.jvp(gd.sin, (X,), (V,)), gd.jacobian(gd.sin)(X), gd.hessian(gd.sin)(X)]
    assert not any(x.requires_grad for x in results)
    assert_close(gd.grad(lambda v: gd.jvp(gd.sin, (X,), (v,))[1].sum())(V), np.cos(X))


def test_refusals():
    with pytest.raises(ValueError, match=r"\(2,\).*\(3,\)"):
        gd.jvp(gd.sin, (X,), (V[:2],))
    with pytest.raises(TypeError, match="tuples"):
        gd.jvp(gd.sin, X, V)
    with pytest.raises(TypeError, match="only floats"):
        gd.jacobian(gd.argmax)(X)


def test_tangents_and_cotangents_go_by_their_keys(run):
    def function(p):
        return {"sum": p["a"] + 2 * p["b"], "a": p["a"]}

    assert_close(
        run(lambda x, v: gd.jvp(function, ({"a": x, "b": x},), ({"b": v, "a": x},)))(X, V)[1]["sum"], X + 2 * V
    )
    assert_close(run(lambda x, v: gd.vjp(function, {"a": x, "b": x})[1]({"a": x, "sum": v}))(X, V)[0]["b"], 2 * V)


@pytest.mark.parametrize("cut", [gd.Tensor.numpy, gd.Tensor.detach])
def test_forward_mode_refuses_a_custom_gradient_that_it_cannot_see_through(cut):
    sine = gd.custom_gradient(lambda g, out, x: cut(g) * gd.cos(x))(gd.sin)
    assert_close(gd.grad(lambda x: sine(x).sum())(X), np.cos(X))
    for derivative in (lambda: gd.jvp(sine, (X,), (V,)), lambda: gd.grad(gd.grad(lambda x: sine(x) ** 2))(1.0)):
        with pytest.raises(gd.GradientError, match="custom gradient"):
            derivative()


def test_a_custom_gradient_may_be_zeros(run):
    scaled = gd.custom_gradient(lambda g, out, x, y: (g * y, gd.zeros_like(y)))(gd.multiply)
    assert_close(run(lambda x, v: gd.jvp(lambda x: scaled(x, x), (x,), (v,))[1])(X, V), X * V)
