import numpy as np
import pytest

import graphdl as gd

A, X = np.arange(6.0).reshape(2, 3), np.array([0.1, -0.2, 0.3])


def test_the_pullback_multiplies_by_the_jacobian_as_often_as_asked(run):
    def rows(a, x):
        out, pullback = gd.vjp(lambda x: gd.tanh(a @ x), x)
        return out, [pullback(row)[0] for row in np.eye(2)]

    out, found = run(rows)(A, X)
    np.testing.assert_allclose(out, np.tanh(A @ X))
    np.testing.assert_allclose(np.stack(found), (1 - np.tanh(A @ X) ** 2)[:, None] * A)
    assert not out.requires_grad and not found[0].requires_grad


def test_containers_integer_results_and_aux():
    def f(pair, unused):
        return {"product": pair["a"] * pair["b"], "best": gd.argmax(pair["a"])}, pair["a"] + 1

    out, pullback, aux = gd.vjp(f, {"a": X, "b": 2.0}, 5.0, has_aux=True)
    pair, unused = pullback({"product": np.ones(3), "best": 0})
    assert out["best"].item() == 2 and aux.tolist() == (X + 1).tolist() and not aux.requires_grad
    assert (pair["a"].tolist(), pair["b"].item(), unused.item()) == ([2, 2, 2], pytest.approx(X.sum()), 0)


def test_a_pullback_is_differentiable_in_its_cotangent_and_in_the_weights():
    _, pullback = gd.vjp(lambda x: A @ x, X)
    np.testing.assert_allclose(gd.grad(lambda g: pullback(g)[0] @ X)(np.ones(2)), A @ X)

    w = gd.Variable(3.0)
    (slope,) = gd.vjp(lambda x: w * w * x, 1.0)[1](1.0)
    slope.backward()
    assert w.grad.item() == 6


def test_a_cotangent_must_fit_the_result():
    _, pullback = gd.vjp(lambda x: (x, x), X)
    with pytest.raises(TypeError, match="nested in the same way"):
        pullback(X)
    with pytest.raises(ValueError, match=r"shape \(2,\) but the result \(3,\)"):
        pullback((X, np.ones(2)))
