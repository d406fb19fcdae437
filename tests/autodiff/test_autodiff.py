"""The backward walk, and every way in which a gradient could be dropped or confused."""

import math

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import graphdl as gd

pytestmark = pytest.mark.gpu

X = np.array([0.3, -1.2, 2.0])


def test_backward_adds_up_and_may_be_repeated():
    x = gd.tensor([1.0, 2.0], requires_grad=True)
    y = x * x
    y.sum().backward()
    y.backward([10, 100])
    assert x.grad.tolist() == [22, 404]
    x.grad = None
    x[0].backward()
    assert x.grad.tolist() == [1, 0]


def test_a_gradient_has_the_type_of_its_owner(run):
    grads = run(gd.grad(lambda a, b: gd.sum(a * b), (0, 1)))(np.ones((2, 1), np.float32), np.ones(3))
    assert [(g.shape, g.dtype) for g in grads] == [((2, 1), np.float32), ((3,), np.float64)]


def test_containers_aux_and_unused_arguments(run):
    def f(p, unused, scale=1):
        return gd.sum(p["w"] * p["b"][0]) * scale, {"twice": p["w"] * 2}

    g = run(gd.value_and_grad(f, (0, -1), has_aux=True))
    (value, aux), (grads, zero) = g({"w": X, "b": [2.0, None]}, np.ones(2), scale=3)
    assert_allclose([value, grads["b"][0]], [6 * X.sum(), 3 * X.sum()])
    assert_allclose(aux["twice"], 2 * X)
    assert (grads["w"].tolist(), grads["b"][1], zero.tolist()) == ([6] * 3, None, [0, 0])


def test_one_tensor_in_two_positions(run):
    x = gd.tensor(3.0, requires_grad=True)
    assert [g.item() for g in run(gd.grad(lambda a, b: a * a * b, (0, 1)))(x, x)] == [18, 9]


def test_grad_nests_to_fourth_order(run):
    f = gd.sin
    for exact in (math.cos(0.7), -math.sin(0.7), -math.cos(0.7), math.sin(0.7)):
        f = gd.grad(f)
        assert run(f)(0.7).item() == pytest.approx(exact)


def test_nested_calls_do_not_confuse_their_variables(run):
    assert run(gd.grad(lambda x: x * gd.grad(lambda y: x + y)(x)))(1.0).item() == 1
    assert run(gd.grad(lambda x: x * gd.grad(lambda y: x * y)(2.0)))(3.0).item() == 6
    assert run(gd.grad(lambda x: gd.value_and_grad(lambda y: y * y)(x)[0]))(3.0).item() == 6
    assert run(gd.grad(lambda x: gd.grad(lambda y: (y, x * y), has_aux=True)(x)[1]))(3.0).item() == 6


def test_a_gradient_penalty_reaches_the_weights(run):
    w = gd.Variable(X)
    run(lambda x: gd.sum(gd.grad(lambda x: gd.sum(w * x * x))(x) ** 2).backward())(np.ones(3))
    assert_allclose(w.grad, 8 * X)


def test_grad_works_under_no_grad_and_leaves_dot_grad_alone(run):
    w = gd.Variable(2.0)
    with gd.no_grad():
        g = run(gd.grad(lambda x: x * x * w))(3.0)
    assert (g.item(), g.requires_grad, w.grad) == (12, False, None)


def test_gradients_for_intermediate_tensors(run):
    w = gd.Variable(3.0)

    def f():
        square = w * w
        return gd.gradients(square * square + w, [square, w])

    assert [g.item() for g in run(f)()] == [18, 109]


def test_no_gradient_passes_through_assign(run):
    w = gd.Variable(2.0)

    def f():
        before = w * w
        w.assign(w * 5)
        (before + w * w).backward()

    run(f)()
    assert w.grad.item() == 4 + 20


def clipped_rule(g, out, x, *, limit):
    return gd.clip(g, -limit, limit)


@gd.custom_gradient(clipped_rule)
def clip_gradient(x, *, limit):
    return x


@gd.custom_gradient(lambda g, out, x, n: (g * n * x ** (n - 1), None))
def power(x, n):
    return x.detach() ** n


def test_custom_gradients(run):
    assert run(gd.grad(lambda x: gd.sum(clip_gradient(x, limit=1) * X)))(X).tolist() == [0.3, -1, 1]
    assert run(gd.grad(gd.grad(lambda x: power(x, 3))))(2.0).item() == 12
    assert gd.grad(gd.grad(run(lambda x: power(x, 3))))(2.0).item() == 12


def test_a_custom_gradient_may_wrap_numpy_code():
    sinh = gd.custom_gradient(lambda g, out, x: g * np.cosh(x.numpy()))(lambda x: np.sinh(x.numpy()))
    assert gd.grad(sinh)(1.0).item() == pytest.approx(math.cosh(1))


@pytest.mark.parametrize("rule", [lambda g, out, x: (g, g), lambda g, out, x: g[:2], lambda g, out, x: g.sum()])
def test_a_malformed_custom_gradient_is_refused(rule):
    with pytest.raises(gd.GradientError, match="custom gradient"):
        gd.grad(lambda x: gd.custom_gradient(rule)(gd.sin)(x).sum())(X)


def test_a_custom_gradient_cannot_hide_a_weight(run):
    w = gd.Variable(1.0)
    with pytest.raises(gd.GradientError, match="positional argument"):
        run(gd.custom_gradient(lambda g, out, x: g)(lambda x: x * w))(1.0)


@pytest.mark.parametrize(
    ("f", "exact"),
    [
        (lambda x: np.sum(np.exp(x)), np.exp(X)),
        (lambda x: np.mean(X * x, axis=0), X / 3),
        (lambda x: np.concatenate([x, X, x]).sum(), [2, 2, 2]),
        (lambda x: np.where(X > 0, x, 0).sum(), [1, 0, 1]),
        (lambda x: (np.eye(3) @ x)[0] * np.float64(2), [2, 0, 0]),
        (lambda x: (scipy.sparse.csr_array(np.diag(X)) @ x).sum(), X),
    ],
)
def test_numpy_functions_keep_the_gradient(run, f, exact):
    assert_allclose(run(gd.grad(f))(X), exact)


@pytest.mark.parametrize(
    "f",
    [
        np.asarray,
        np.cbrt,
        np.median,
        np.add.reduce,
        np.fft.fft,
        lambda x: np.array([x[0], x[1]]),
        lambda x: np.exp(x, out=np.empty(3)),
        lambda x: np.zeros(3).__iadd__(x),
        lambda x: np.zeros(3).__setitem__(0, x[0]),
        lambda x: np.float64(x[0]),
        lambda x: math.sin(x[0]),
        lambda x: X.dot(x),
    ],
)
def test_what_would_drop_the_gradient_is_refused(run, f):
    with pytest.raises((gd.GradientError, gd.TraceError, ValueError)) as refusal:
        run(gd.grad(lambda x: gd.sum(f(x))))(X)
    # NumPy wraps what goes wrong in an item assignment in a ValueError of its own.
    assert isinstance(refusal.value.__cause__ or refusal.value, gd.GradientError | gd.TraceError)


def test_a_compiled_function_is_a_node_of_the_eager_tape(backend):
    w, leaf = gd.Variable(X), gd.tensor(2.0, requires_grad=True)
    outside = leaf * 3

    def f(x, y):
        return {"a": gd.tanh(x * w) * outside + y * leaf, "index": gd.argmax(x), "unused": gd.log(x)}

    def derivatives(f):
        x = gd.tensor(X, requires_grad=True)
        cost = gd.sum(f(f(x, x)["a"], x * 2)["a"] ** 2)
        first = gd.gradients(cost, [x, w, leaf])
        second = gd.gradients(sum(gd.sum(g * g) for g in first), [x, w, leaf])
        return [g.numpy() for g in first + second]

    for got, expected in zip(derivatives(gd.compile(f, backend=backend)), derivatives(f)):
        assert_allclose(got, expected, rtol=1e-9)


def test_the_backward_pass_of_a_compiled_call_sees_that_calls_draws(backend):
    f = gd.compile(lambda x: x * gd.random.uniform(3, dtype="float64"), backend=backend)
    x = gd.tensor(np.ones(3), requires_grad=True)
    first, _ = f(x), f(x)
    first.sum().backward()
    assert x.grad.tolist() == first.tolist()


def test_compiled_functions_that_return_an_argument_or_a_weight(backend):
    w, x = gd.Variable(2.0), gd.tensor(3.0, requires_grad=True)
    a, b, c = gd.compile(lambda x: (x, w, x), backend=backend)(x)
    (a * b * c).backward()
    assert (x.grad.item(), w.grad.item()) == (12, 9)


def spent_results():
    w = gd.Variable(np.ones(3))
    p = gd.placeholder(3, "float64")
    return w, [
        gd.compile(lambda x: ((x * w).sum(), w.assign(w + 1))[0]),
        lambda x: gd.compile(lambda x: (x * w).sum()).scan(x.detach()).sum(),
        lambda x: gd.Graph([p], [(p * w).sum()]).compile()(x)[0],
        lambda x: gd.Graph([p], [(p * w).sum()]).compile()(x.detach())[0],
    ]


@pytest.mark.parametrize("which", range(4))
def test_results_that_cannot_pass_a_gradient_refuse_it(which):
    w, functions = spent_results()
    f, x = functions[which], gd.tensor(X, requires_grad=True)
    for attempt in (
        lambda: f(x).backward(),
        lambda: (f(x) * 2 + x.sum()).backward(),
        *([lambda: gd.grad(f)(X)] if which else []),  # within grad, a step that assigns runs define-by-run
        lambda: gd.gradients(f(x), [w]),
        lambda: gd.compile(lambda y: y * 2)(f(x)).backward(),
    ):
        with pytest.raises(gd.GradientError):
            attempt()
    assert x.grad is w.grad is None
    result = f(x)
    assert np.asarray(result * 2) == 2 * result.item()
    assert gd.grad(lambda y: y * y)(result).item() == 2 * result.item()
    assert gd.grad(lambda y: y * result)(1.0).item() == result.item()


def test_a_backward_pass_that_fails_changes_no_grad():
    a, b = gd.Variable(1.0), gd.Variable(1.0)
    with pytest.raises(ZeroDivisionError):
        (gd.custom_gradient(lambda g, out, x: 1 / 0)(gd.sin)(b) + a).backward()
    assert a.grad is b.grad is None


def test_an_exception_inside_grad_leaves_no_mode_behind():
    with pytest.raises(ZeroDivisionError), gd.no_grad():
        gd.compile(gd.grad(lambda x: 1 / 0))(1.0)
    assert (y := gd.Variable(2.0) * 2).item() == 4
    assert y.requires_grad
