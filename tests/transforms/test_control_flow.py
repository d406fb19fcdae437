"""`gd.cond` and `gd.while_loop` against Python's `if` and `while`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphdl as gd
from graphdl import nn, optim

pytestmark = pytest.mark.cuda_host

RNG = np.random.default_rng(0)
W, X = RNG.normal(size=(3, 3)), RNG.normal(size=3)
YES, NO = np.array(True), np.array(False)


def python_cond(pred, if_true, if_false, *operands):
    return (if_true if pred else if_false)(*operands)


def python_while(keep_going, body, carry, max_steps=10**9):
    for _ in range(max_steps):
        if not keep_going(carry):
            break
        carry = body(carry)
    return carry


@gd.custom_gradient(lambda g, out, x: g * gd.cos(x) / gd.any(g != 0))
def wary(x):
    """Its rule turns a zero cotangent into NaN."""
    return gd.sin(x)


def nothing():
    return None


def _branches(cond, loop, w, x, n):
    a, b = wary(x @ w), wary(x * w[0])
    first, second = cond(n > 1, lambda a: (gd.tanh(a @ w), x), lambda a: (b * b, wary(x)), a)
    return first * second


def _handed_on(cond, loop, w, x, n):
    return cond(n > 0, lambda a, b: a, lambda a, b: b, wary(x), wary(w[1])) ** 2


def _loop(cond, loop, w, x, n):
    u = wary(w)
    return loop(lambda c: c[0] < n, lambda c: (c[0] + 1, wary(c[2] @ u), c[1] * x), (0, wary(x), wary(w[0])), 4)[1]


def _branch_in_a_loop(cond, loop, w, x, n):
    u = wary(w)

    def body(c):
        return c[0] + 1, cond(c[0] == 1, lambda h: wary(h @ u), lambda h: gd.sin(h) * x, c[1])

    return loop(lambda c: c[0] < n, body, (0, x), 4)[1]


def _loop_in_a_branch(cond, loop, w, x, n):
    def halve(h):
        return loop(lambda c: c[0] < n, lambda c: (c[0] + 1, gd.tanh(c[1] @ w)), (0, h), 5)[1]

    return cond(n % 2, halve, lambda h: x * x, wary(x))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("program", [_branches, _handed_on, _loop, _branch_in_a_loop, _loop_in_a_branch])
def test_values_and_derivatives_are_pythons(run, program, order):
    def derivatives(cond, loop):
        def loss(w, x, n):
            return gd.sum(gd.sin(program(cond, loop, w, x, n)))

        def slope(w, x, n):
            return sum(gd.sum(g * gd.cos(a)) for g, a in zip(gd.grad(loss, (0, 1))(w, x, n), (w, x)))

        return gd.value_and_grad(loss if order == 1 else slope, (0, 1))

    tested = run(derivatives(gd.cond, gd.while_loop))
    for n in range(5):
        (value, grads), (wanted, wanted_grads) = (
            f(W, X, np.array(n)) for f in (tested, derivatives(python_cond, python_while))
        )
        for got, expected in zip([value, *grads], [wanted, *wanted_grads]):
            assert np.isfinite(expected.numpy()).all()
            assert_allclose(got, expected, atol=1e-11)


def test_a_compiled_branch_on_an_eager_tape_gives_no_gradient_to_the_other_side(backend):
    choose = gd.compile(lambda p, a, b: gd.cond(p, lambda: a * 2, lambda: b * 3), backend=backend)
    a, b = gd.Variable(np.ones(1)), gd.Variable(np.ones(1))
    choose(YES, a * 1, b @ np.full((1, 1), np.inf)).sum().backward()
    assert (a.grad.tolist(), b.grad) == ([2], None)


@pytest.mark.parametrize("transform", [gd.rematerialize, gd.vmap])
def test_an_untaken_branch_gives_no_gradient_through_a_transform(run, transform):
    w, x = gd.Variable(2.0), gd.Variable(np.ones(2))
    step = run(lambda p: transform(lambda x: gd.cond(p, lambda: x * w, lambda: x))(x).sum().backward())
    step(NO)
    assert (w.grad, x.grad.tolist()) == (None, [1, 1])
    step(YES)
    assert (w.grad.item(), x.grad.tolist()) == (2, [3, 3])


def test_a_length_that_does_not_reach_an_input_gives_it_no_cotangent(run):
    def loss(x, n):
        return gd.scan(lambda c, _: (c[::-1], None), (x, x @ np.full((1, 1), np.inf)), gd.arange(3), n)[0][0].sum()

    assert [run(gd.grad(loss))(np.ones(1), np.array(n)).item() for n in range(4)] == [1, np.inf, 1, np.inf]


def test_only_the_branch_taken_checks_assigns_and_draws(backend):
    def results(wrap):
        gd.random.seed(0)
        count = gd.Variable(0, trainable=False)

        def risky(i):
            count.assign(count + 1)
            return gd.arange(3.0)[i] + gd.random.uniform()

        def refuse(i):
            gd.check(False, "never")
            return 0.0

        step = wrap(lambda i: gd.cond(i < 3, risky, lambda i: gd.cond(i > 8, refuse, lambda i: -1.0, i), i))
        found = [step(np.array(i)).item() for i in (1, 7, 2)]
        for i, error in ((-4, IndexError), (9, ValueError)):
            with pytest.raises(error):
                step(np.array(i))
        return [*found, gd.random.uniform().item()], count.item()

    (got, count), (expected, _) = results(lambda f: gd.compile(f, backend=backend)), results(lambda f: f)
    assert_allclose(got, expected)
    assert count == 2


def test_the_gradient_of_what_is_not_run_does_not_check_either(backend):
    def loss(x, i):
        def look_up():
            return x[i] ** 2

        in_a_loop, _ = gd.scan(lambda c, _: (c * look_up(), None), x[0], x, gd.astype(i < 3, "int64"))
        return gd.cond(i < 3, look_up, lambda: x[1]) + in_a_loop

    assert gd.compile(gd.grad(loss), backend=backend)(X, np.array(7)).tolist() == [1, 1, 0]


def _skip_on_nan(loss, opt, count):
    loss.backward()
    gd.cond(gd.isfinite(loss), opt.step, opt.zero_grad)


def _backward_in_the_branch(loss, opt, count):
    gd.cond(gd.isfinite(loss), lambda: (loss.backward(), opt.step())[1], nothing)


def _accumulate(loss, opt, count):
    gd.cond(gd.isfinite(loss), loss.backward, nothing)
    optim.clip_grad_norm_(opt.param_groups[0].params, 5.0)
    gd.cond(count % 2 == 0, opt.step, nothing)


def _step_on_what_there_is(loss, opt, count):
    gd.cond(gd.isfinite(loss), lambda: loss * 2, lambda: gd.sum(opt.param_groups[0].params[1] ** 2)).backward()
    opt.step()


def _keep_pending(loss, opt, count):
    gd.where(gd.isfinite(loss), opt.param_groups[0].params[0][count % 4].sum(), 0).backward()
    gd.cond(count % 3 == 0, opt.step, nothing)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "finish", [_skip_on_nan, _backward_in_the_branch, _accumulate, _step_on_what_there_is, _keep_pending]
)
def test_training_with_branches_leaves_the_state_that_eager_code_does(backend, finish, sparse):
    def history(wrap):
        table = gd.Variable(np.linspace(-1, 1, 600).reshape(200, 3), sparse=sparse)
        w, count = gd.Variable(W), gd.Variable(0, trainable=False)
        opt = optim.AdamW([table, w], lr=0.1)

        @wrap
        def step(x):
            count.assign(count + 1)
            finish(gd.sum(gd.tanh(table[gd.arange(2) + count] @ w) * x), opt, count)

        for scale in (1, 2, np.nan, np.nan, 3, np.nan, 1):
            step(X * scale)
            yield from (None if x is None else x.numpy() for x in (table, w, table.grad, w.grad))

    for got, expected in zip(history(lambda f: gd.compile(f, backend=backend)), history(lambda f: f)):
        assert (got is None) == (expected is None)
        if got is not None:
            assert_allclose(got, expected, atol=1e-9, equal_nan=False)


@pytest.mark.parametrize("failing", ["inside", "after", "other branch"])
def test_a_failure_leaves_what_a_branch_assigned(backend, failing):
    w = gd.Variable(np.ones((20, 30)), trainable=False)

    def bump(where):
        w.assign(w + 1)
        gd.check((w < 3) | (failing != where), "too large")

    @gd.compile(backend=backend)
    def step(p):
        gd.cond(p, lambda: bump("inside"), nothing)
        gd.cond(~p, nothing, lambda: bump("other branch"))
        gd.check((w < 4) | (failing != "after"), "too large")

    step(NO)
    w.assign(1 if failing != "after" else 2)
    w.assign(w + (failing == "inside"))
    before = w.numpy()
    with pytest.raises(ValueError, match="too large"):
        step(YES)
    assert (w.numpy() == before).all()


def test_numbers_take_the_dtype_that_they_meet(run):
    x = np.ones((), "float32")
    assert run(lambda p, x: x * gd.cond(p, lambda: 1.0, lambda: 2.0))(NO, x).dtype == gd.float32
    assert run(lambda p, x: x * gd.cond(p, lambda: x, lambda: 0))(NO, x).dtype == gd.float32
    for n in (0, 1, 3):
        total = run(lambda x, n: gd.while_loop(lambda c: c < n, lambda c: c + x, 0.0))(x, np.array(n))
        assert (total.dtype, total.item()) == (gd.float32, n)


def test_a_loop_ends_on_its_condition_or_its_bound(run):
    tests = gd.Variable(0, trainable=False)

    def collatz(n, most):
        def keep_going(c):
            tests.assign(tests + 1)
            return c["n"] != 1

        def body(c):
            return {"n": gd.cond(c["n"] % 2, lambda n: 3 * n + 1, lambda n: n // 2, c["n"]), "steps": c["steps"] + 1}

        return gd.while_loop(keep_going, body, {"n": n, "steps": 0}, most)["steps"]

    cases = [(27, None), (1, None), (32, 5), (1, np.array(0)), (2, 9)]
    assert [run(collatz)(np.array(n), most).item() for n, most in cases] == [111, 0, 5, 0, 1]
    assert tests.item() == 117 + len(cases)
    assert [run(collatz)(np.array(32), most).item() for most in (4, np.array(4), 0)] == [4, 4, 0]


@pytest.mark.parametrize("transform", [gd.grad, gd.hessian, gd.rematerialize, lambda f: lambda x: gd.vmap(f)(x[None])])
def test_a_check_that_a_loop_has_finished_raises_under_any_transform(run, transform):
    def finished(x):
        result = gd.while_loop(lambda c: c < 10, lambda c: c * x, x, 3)
        gd.check(result >= 10, "unfinished")
        return result

    tested = run(transform(lambda x: gd.cond(x > 1, finished, lambda x: x, x)))
    assert all(np.isfinite(tested(np.array(x)).item()) for x in (0.5, 2.0))
    with pytest.raises(ValueError, match="unfinished"):
        tested(np.array(1.5))


def test_the_order_of_a_dicts_keys_does_not_matter(run):
    def cell(carry, x):
        y = gd.cond(x > 0, lambda: [{"a": x, "b": 2 * x}], lambda: [{"b": 4 * x, "a": 3 * x}])
        return {"sum": carry["sum"] + x, "count": carry["count"] + 1}, y

    last, (ys,) = run(lambda xs: gd.scan(cell, {"count": 0, "sum": 0.0}, xs))(np.array([2.0, -1.0]))
    assert {key: x.tolist() for key, x in (last | ys).items()} == {"count": 2, "sum": 1, "a": [2, -3], "b": [4, -4]}


def test_eager_steps_whose_ys_differ_are_refused():
    with pytest.raises(TypeError, match=r"\{a: .*\{b: "):
        gd.scan(lambda c, x: (c, {"a": x} if x > 0 else {"b": x}), 0, np.array([2.0, -1.0]))


@pytest.mark.parametrize("otherwise", [0, 0.0])
@pytest.mark.parametrize("xs", [[0.5, -1], [-1, 0.5]])
def test_a_branch_may_return_a_plain_zero(run, xs, otherwise):
    def relu(x):
        return gd.cond(x > 0, lambda: x, lambda: otherwise)

    xs = np.array(xs, "float32")
    ys = run(lambda xs: gd.scan(lambda c, x: (c, relu(x)), 0, xs)[1])(xs)
    assert (ys.dtype, ys.tolist()) == (gd.float32, np.maximum(xs, 0).tolist())
    assert [run(gd.grad(relu))(x).item() for x in xs] == (xs > 0).tolist()


def test_a_traced_recursion_is_named():
    def factorial(n):
        return gd.cond(n <= 1, lambda: 1, lambda: n * factorial(n - 1))

    assert factorial(np.array(4)).item() == 24
    with pytest.raises(gd.TraceError, match="recursion"):
        gd.compile(factorial)(np.array(4))


def test_placeholders_go_through_both(backend):
    x = gd.placeholder((), "float64")
    y = gd.cond(x > 0, lambda: gd.while_loop(lambda c: c < 10, lambda c: c * x, x, 9), lambda: -x)
    run = gd.Graph([x], [y, *gd.gradients(y, [x])]).compile(backend)
    assert [[r.item() for r in run(np.array(v))] for v in (3.0, -2.0)] == [[27, 27], [2, -1]]


@pytest.mark.parametrize("where", ["scan", "next step", "while", "branch", "through a carry"])
def test_a_gradient_that_an_assignment_cuts_is_refused(run, where):
    state = gd.Variable(1.0, trainable=False)

    def keep(value, result):
        state.assign(value)
        return result

    def loss(x):
        if where == "next step":
            return gd.scan(lambda c, _: (keep(x * 2, c + state), None), x, length=2)[0]
        if where == "scan":
            gd.scan(lambda c, item: (keep(item, c), None), 0, gd.stack([x, x]))
        elif where == "while":
            gd.while_loop(lambda c: c < 2, lambda c: keep(x * 2, c + 1), 0)
        elif where == "branch":
            gd.cond(x > 0, lambda: keep(x * 2, None), lambda: keep(0.0, None))
        else:
            gd.scan(lambda c, _: (keep(c, c * x), None), gd.ones(()), length=2)
        return state * x

    with pytest.raises(gd.GradientError, match="assign"):
        run(gd.grad(loss))(np.array(1.0))


def test_an_assignment_that_cuts_nothing_is_not_refused(run):
    state, unread = gd.Variable(1.0, trainable=False), gd.Variable(0.0, trainable=False)

    def loss(x):
        def cell(carry, _):
            state.assign(carry[0])
            unread.assign(unread + carry[1])
            return (carry[0] + 1, carry[1] * x), None

        return gd.scan(cell, (gd.ones(()), x), length=2)[0][1] * state

    assert run(gd.grad(loss))(np.array(2.0)).item() == 24


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: gd.cond(x[0] > 0, lambda: x, lambda: x[1:]), TypeError, r"if_true .*\(3,\).*if_false .*\(2,\)"),
        (lambda x: gd.cond(x[0] > 0, lambda: x, lambda: x > 0), TypeError, "float64.*bool"),
        (lambda x: gd.cond(x[0] > 0, lambda: (x, x), nothing), TypeError, "if_false None"),
        (lambda x: gd.cond(x > 0, nothing, nothing), ValueError, "any or all"),
        (lambda x: gd.cond(x[0] > 0, x, x), TypeError, "gd.where"),
        (lambda x: gd.while_loop(gd.any, lambda c: c[1:], x), TypeError, r"while_loop.*\(3,\).*\(2,\)"),
        (lambda x: gd.while_loop(gd.any, gd.sin, x, 2.5), TypeError, "max_steps"),
        (lambda x: gd.while_loop(gd.any, gd.sin, x, -1), ValueError, "max_steps"),
        (gd.grad(lambda x: gd.while_loop(gd.any, gd.floor, x).sum()), gd.GradientError, "max_steps"),
        (lambda x: x if x[0] else -x, gd.TraceError, "gd.cond or gd.while_loop"),
    ],
)
def test_misuse_is_named_at_the_users_line(call, error, text):
    with pytest.raises(error, match=text) as caught:
        gd.compile(call)(X)
    assert "test_control_flow.py" in str(caught.value)


def test_a_module_may_be_an_operand(run):
    net = nn.Linear(3, 3)
    result = run(lambda p, x: gd.cond(p, lambda net, x: net(x), lambda net, x: -net(x), net, x))(NO, X)
    assert_allclose(result.detach(), -net(X).detach(), rtol=1e-5)
