import copy
import pickle
from functools import partial

import numpy as np
import pytest

import graphdl as gd
from graphdl import nn, optim
from graphdl.state import clock

pytestmark = pytest.mark.gpu

# Each rule, and w after three steps on w**2 / 2 from w = 1 at a rate of 0.1, as PyTorch 2.13 gives it.
RULES = [
    (optim.SGD, 0.729),
    (partial(optim.SGD, momentum=0.9), 0.486),
    (partial(optim.SGD, momentum=0.9, nesterov=True), 0.327321),
    (partial(optim.Adagrad, eps=0.1), 0.796509507),
    (partial(optim.RMSprop, eps=0.1), 0.140266915),
    (partial(optim.Adadelta, eps=0.1), 0.795465204),
    (partial(optim.Adam, eps=0.1), 0.729687568),
    (partial(optim.Adam, eps=0.1, weight_decay=0.1), 0.727362572),
    (partial(optim.AdamW, eps=0.1, weight_decay=0.1), 0.703021311),
    (partial(optim.SGD, momentum=0.9, dampening=0.3, weight_decay=0.1), 0.51606281),
    (partial(optim.SGD, maximize=True), 1.331),
    (partial(optim.Adagrad, lr_decay=0.5, initial_accumulator_value=0.2), 0.840156081),
    (partial(optim.RMSprop, alpha=0.5, centered=True, momentum=0.5), 0.163721414),
    (partial(optim.Adam, betas=(0.5, 0.1), amsgrad=True), 0.711678473),
]


def test_update_rules(run):
    weights = [gd.Variable(1.0) for _ in RULES]
    optimizers = [rule([w], lr=0.1) for (rule, _), w in zip(RULES, weights)]

    @run
    def step():
        for w, opt in zip(weights, optimizers):
            (w * w / 2).backward()
            opt.step()

    for _ in range(3):
        step()
    np.testing.assert_allclose([w.item() for w in weights], [value for _, value in RULES], atol=1e-9)
    assert all(w.grad is None for w in weights) and getattr(step, "compilations", 1) == 1


def test_groups_have_their_own_options_and_rates(run):
    w, b, unused = gd.Variable(np.float32([1])), gd.Variable(np.float32([1])), gd.Variable(1.0)
    opt = optim.SGD([{"params": [w, unused]}, {"params": b, "weight_decay": 0}], lr=0.5, weight_decay=1)

    @run
    def step():
        (w + b).sum().backward()
        opt.step()
        return w.detach(), b.detach()

    assert [x.item() for x in step()] == [0, 0.5]
    opt.lr = 0.25
    assert [x.item() for x in step()] == [-0.25, 0.25]
    opt.param_groups[1]["lr"] = 1
    assert [x.item() for x in step()] == [-0.4375, -0.75] and getattr(step, "compilations", 1) == 1
    opt.param_groups[1]["momentum"] = 0.5
    step()
    assert step()[1].item() == -0.75 - 1 - 1.5 and unused.item() == 1


def test_a_rate_can_decay_inside_the_step(run):
    opt = optim.SGD([{"params": gd.Variable(1.0)}, {"params": gd.Variable(1.0)}], lr=1)

    @run
    def decay(x):
        opt.lr *= 0.5
        return opt.lr * x

    x = gd.ones(1, "float32")
    assert [decay(x).item() for _ in range(3)] == [0.5, 0.25, 0.125] and decay(x).dtype == np.float32
    opt.param_groups[0]["lr"] = 1
    with pytest.raises((ValueError, IndexError), match="theirs differ"):
        decay(x)
    assert [group["lr"] for group in opt.param_groups] == [1, 0.0625]


def test_state_and_rates_add_nothing_to_a_compiled_call():
    def guards(layers):
        net = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))
        opt = optim.Adam(net.parameters())
        schedule = optim.lr_scheduler.ExponentialLR(opt, 0.9)

        @gd.compile(backend="numpy")
        def step(x):
            net(x).sum().backward()
            opt.step()
            schedule.step()

        step(np.ones(2))
        ((variant,),) = step._cache._variants.values()
        return len(variant.guards._others + variant.guards._copies)

    assert guards(1) == guards(8)


def test_new_rates_between_calls_leave_the_program_bound():
    net = nn.Linear(2, 2)
    opt = optim.Adam(net.parameters())
    schedule = optim.lr_scheduler.CosineAnnealingLR(opt, 100)

    @gd.compile
    def step(x):
        net(x).sum().backward()
        opt.step()

    epochs = []
    for _ in range(5):
        step(np.ones(2))
        schedule.step()
        opt.lr *= 0.9
        net.train()
        epochs.append(clock.epoch)
    assert epochs[-1] == epochs[-2] and step.compilations == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_as_the_original_does(clone):
    def train(net, opt, schedule):
        net(np.ones(2)).sum().backward()
        opt.step()
        schedule.step()
        return net.weight.tolist()

    net = nn.Linear(2, 2)
    opt = optim.Adam(net.parameters(), 0.1)
    original = net, opt, optim.lr_scheduler.ExponentialLR(opt, 0.5)
    before, other = train(*original), clone(original)
    assert train(*original) == train(*other) != before


def test_a_rule_of_ones_own(run):
    class SignOfMean(optim.Optimizer):
        @classmethod
        def initial_state(cls, group):
            return {"total": 0}

        def update(self, w, g, state, lr, group):
            state.total = group.memory * state.total + g
            return w - lr * gd.sign(state.total)

    w = gd.Variable(0.0)
    opt = SignOfMean([w], 1.0, memory=0.5)
    step = run(lambda g: opt.step(lambda: (g * w).backward()))
    step(4.0)
    step(-1.0)
    assert w.item() == -2


def test_bad_settings_are_refused():
    w = gd.Variable(1.0)
    opt = optim.Adam([w])
    mistakes = {
        "twice": lambda: optim.SGD([w, w]),
        "got none": lambda: optim.SGD([]),
        "trainable Variables": lambda: optim.SGD([gd.tensor(1.0, requires_grad=True)]),
        "no fixed order": lambda: optim.SGD({w}),
        "weight_deacy": lambda: optim.SGD([{"params": [w], "weight_deacy": 0}]),
        "needs a momentum": lambda: optim.SGD([w], nesterov=True),
        "betas": lambda: opt.param_groups[0].update({"lr": 1, "betas": (0.9, 1)}),
        "no option 'momentum'": lambda: opt.param_groups[0].update({"momentum": 0.9}),
        "lr must": lambda: setattr(opt, "lr", float("nan")),
        "belongs to the groups": lambda: setattr(opt, "weight_decay", 0.1),
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError, AttributeError), match=message):
            mistake()
    assert opt.lr == 1e-3


@pytest.mark.parametrize(
    "rule",
    [partial(optim.SGD, momentum=0.9, weight_decay=0.1), optim.Adagrad, optim.Adadelta, optim.RMSprop, optim.AdamW],
)
def test_sparse_updates_touch_used_rows_only(run, rule):
    start = np.random.default_rng(0).normal(size=(7, 2))
    by_rows, whole, plain = gd.Variable(start, sparse=True), gd.Variable(start, sparse=True), gd.Variable(start)
    opt = rule([by_rows, whole, plain], lr=0.1)

    @run
    def step(rows, scales):
        for vectors in (by_rows[rows], (1 * whole)[rows], plain[rows]):
            (scales[:, None] * vectors**2).sum().backward()
        opt.step()

    step(np.array([1, 4, 1, 2, 5, 5]), np.array([1, 2, 3, 1, 1, -1.0]))  # the gradients of row 5 cancel
    first = {name: x.numpy() for name, x in gd.checkpoint.variables([by_rows, opt.param_groups[0]]).items()}
    step(np.array([1, 1, 4, 4, 4, 2]), np.array([1, 2, 3, 1, 1, 0.0]))
    np.testing.assert_allclose(by_rows.numpy(), whole.numpy(), rtol=1e-12)
    np.testing.assert_allclose(by_rows.numpy()[[1, 4]], plain.numpy()[[1, 4]], rtol=1e-12)
    np.testing.assert_array_equal(by_rows.numpy()[[0, 3, 5, 6]], start[[0, 3, 5, 6]])
    for name, x in gd.checkpoint.variables([by_rows, opt.param_groups[0]]).items():
        if x.ndim and not name.startswith("1.state.2"):
            np.testing.assert_array_equal(x.numpy()[2], first[name][2])


def test_a_clipped_sparse_step_computes_nothing_the_size_of_the_table():
    table = nn.Embedding(1000, 4, padding_idx=0, sparse=True)
    opt = optim.Adam(table.parameters())

    @gd.compile(backend="numpy")
    def step(rows):
        (table(rows) ** 2).sum().backward()
        optim.clip_grad_value_(table.parameters(), 1)
        optim.clip_grad_norm_(table.parameters(), 1)
        opt.step()

    large = {node.op.name for node in step.graph(np.array([1, 2, 1])).nodes if node.types[0].shape == (1000, 4)}
    assert large == {"variable", "scatter"}


@pytest.mark.parametrize("sparse", [False, True])
def test_clipping_sums_repeated_rows_first(run, sparse):
    table, b = gd.Variable(np.zeros((9, 1), "float32"), sparse=sparse), gd.Variable(np.float32(0))

    @run
    def clipped(rows, size):
        def gradients(clip):
            table.grad = b.grad = None
            (size * (table[rows].sum() - 4 * b)).backward()
            return clip([table, b]), table.grad[1, 0], b.grad

        by_norm = gradients(lambda params: optim.clip_grad_norm_(params, 1.0))
        largest = gradients(lambda params: optim.clip_grad_norm_(params, 2.0, np.inf))
        return by_norm, largest, gradients(lambda params: optim.clip_grad_value_(params, 2.5))[1:]

    def values(size):
        return [x.item() for group in clipped(np.array([1, 1, 1]), size) for x in group]

    assert values(1.0) == pytest.approx([5, 0.6, -0.8, 4, 1.5, -2, 2.5, -2.5])
    assert values(0.1) == pytest.approx([0.5, 0.3, -0.4, 0.4, 0.3, -0.4, 0.3, -0.4])
    assert values(1e30)[:3] == pytest.approx([5e30, 0.6, -0.8])


def test_the_proximal_step_solves_the_lasso(run):
    w, target = gd.Variable(np.ones(4)), np.array([3, -2, 0.5, -0.25])
    opt = optim.SGD([w], lr=0.5)

    @run
    def step():
        (nn.mse_loss(w, target, reduction="sum") / 2).backward()
        opt.step()
        optim.proximal_l1_(w, opt.lr * 0.75)

    for _ in range(40):
        step()
    assert w.tolist()[:2] == pytest.approx([2.25, -1.25]) and w.tolist()[2:] == [0, 0]


def rosenbrock(w):
    loss = (100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).sum()
    loss.backward()
    return loss


def test_lbfgs_with_fixed_steps(run):
    w = gd.Variable([-1.2, 1, 0.5, 0.3])
    opt = optim.LBFGS([w], lr=0.3, max_iter=6, history_size=3)
    step = run(lambda: opt.step(lambda: rosenbrock(w)))
    losses = [step().item() for _ in range(4)]
    np.testing.assert_allclose(w.numpy(), [-0.8699407, 0.76917625, 0.59968274, 0.36223419], atol=1e-7)  # PyTorch's
    assert losses[0] == pytest.approx(49.7) and w.grad is None and getattr(step, "compilations", 1) == 1
    w.assign(1.0)
    assert step().item() == 0 and w.tolist() == [1] * 4


def test_lbfgs_with_a_line_search(run):
    w = gd.Variable([-1.2, 1.0])
    optim.LBFGS([w], max_iter=100, history_size=5, line_search_fn="strong_wolfe").step(run(lambda: rosenbrock(w)))
    np.testing.assert_allclose(w.numpy(), 1, atol=1e-4)


def test_the_line_search_backs_away_from_nan_and_survives_an_error():
    w, calls = gd.Variable(np.float32([3])), []
    opt = optim.LBFGS([w], lr=50, max_eval=200, line_search_fn="strong_wolfe")

    def closure():
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        loss = (w - gd.log(w)).sum()
        loss.backward()
        return loss

    with pytest.raises(KeyboardInterrupt):
        opt.step(closure)
    assert w.item() == 3
    opt.step(closure)
    assert w.item() == pytest.approx(1, abs=1e-2)
    with pytest.raises(gd.TraceError, match="compile the closure"):
        gd.compile(lambda: opt.step(closure), backend="numpy")()
    with pytest.raises(ValueError, match="backward"):
        opt.step(lambda: w.sum())
