"""The mathematics of deep stacking networks, against NumPy, finite differences and identities."""

import numpy as np
import pytest
from scipy import sparse
from scipy.special import expit

from graphdl.models import DSNClassifier, DSNRegressor
from graphdl.models.base.shards import Local
from graphdl.models.stacking import passes
from graphdl.models.stacking.data import Chunk
from graphdl.models.stacking.learning import Objective, descend
from graphdl.models.stacking.model import Coding, Moments, best_alpha, solve

ROWS, COLUMNS, CLASSES, WIDTH = 40, 4, 3, 6
rng = np.random.default_rng(0)
X, LABELS, BELOW = rng.normal(size=(ROWS, COLUMNS)), np.arange(ROWS) % CLASSES, rng.normal(size=(ROWS, CLASSES))
T, W = np.eye(CLASSES)[LABELS], rng.normal(size=(COLUMNS + CLASSES + 1, WIDTH))
PLAIN = Coding(np.zeros(COLUMNS), np.ones(COLUMNS), np.zeros(CLASSES), np.ones(CLASSES))
PENALTIES = pytest.mark.parametrize("alpha, gamma", [(0.0, 0.0), (0.01, 0.0), (0.0, 0.3), (0.01, 0.3)])


def objective(alpha=0.01, gamma=0.0, cuts=(), rows=range(ROWS), form=np.asarray, weights=None):
    weights = np.ones(ROWS) if weights is None else weights
    parts = np.split(np.array(rows), cuts)
    return Objective(
        Local(Chunk(form(X), i, LABELS[i], weights[i], None, (BELOW[i],)) for i in parts), PLAIN, alpha, gamma
    )


def design(w):
    return np.c_[expit(np.c_[X, BELOW, np.ones(ROWS)] @ w), np.ones(ROWS)]


def penalty(width):
    return np.diag([1.0] * width + [0.0])


@PENALTIES
def test_the_gradient_is_that_of_the_loss_with_the_upper_weights_solved_anew(alpha, gamma):
    f, differences = objective(alpha, gamma), np.zeros_like(W)
    for index in np.ndindex(W.shape):
        nudge = np.zeros_like(W)
        nudge[index] = 1e-5
        differences[index] = (f.at(W + nudge).solution.loss - f.at(W - nudge).solution.loss) / 2e-5
    np.testing.assert_allclose(f.gradient(W), differences, rtol=0, atol=1e-9)


def test_weight_decay_spares_the_bias_and_is_heavier_on_the_outputs_below():
    plain, decayed = objective(), objective()
    decayed.decay, rates = 0.1, 0.1 * np.array([1] * COLUMNS + [25] * CLASSES + [0])[:, None]
    assert decayed.at(W).solution.loss == pytest.approx(plain.at(W).solution.loss + (rates * W**2).sum())
    np.testing.assert_allclose(decayed.gradient(W), plain.gradient(W) + 2 * rates * W, atol=1e-13)


@PENALTIES
def test_normal_equations_and_the_loss_from_the_sums(alpha, gamma):
    solution, G = objective(alpha, gamma).at(W).solution, design(W)
    U = solution.upper
    residuals = G @ U - (np.c_[T, gamma**0.5 * X] if gamma else T)
    np.testing.assert_allclose(G.T @ residuals / ROWS + alpha * penalty(WIDTH) @ U, 0, atol=1e-14)
    assert solution.loss == pytest.approx((residuals**2).sum() / ROWS + alpha * (U[:-1] ** 2).sum(), abs=1e-14)


@PENALTIES
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_unequal_and_empty_shards_give_the_same_sums(alpha, gamma, form):
    whole, split = objective(alpha, gamma), objective(alpha, gamma, cuts=(1, 1, 30), form=form)
    np.testing.assert_allclose(split.at(W).solution.upper, whole.at(W).solution.upper, rtol=0, atol=1e-13)
    np.testing.assert_allclose(split.gradient(W), whole.gradient(W), rtol=0, atol=1e-14)


@pytest.mark.parametrize(
    "form, dtype, tolerance", [(np.asarray, "float32", 1e-4), (sparse.csr_array, "float64", 1e-11)]
)
def test_compiled_blocks_and_strips_agree_with_numpy(monkeypatch, form, dtype, tolerance):
    sizes = {"passes._WORTH_COMPILING": 0, "data._FEWEST_ROWS": 16, "data._MOST_ROWS": 16, "model._STRIP": 4}
    for name, value in sizes.items():
        monkeypatch.setattr(f"graphdl.models.stacking.{name}", value)
    f, G = objective(form=form), design(W)
    U = np.linalg.solve(G.T @ G + ROWS * 0.01 * penalty(WIDTH), G.T @ T)
    H = G[:, :-1]
    gradient = 2 / ROWS * np.c_[X, BELOW, np.ones(ROWS)].T @ ((G @ U - T) @ U[:-1].T * H * (1 - H))
    np.testing.assert_allclose(f.at(W.astype(dtype)).solution.upper, U, atol=tolerance)
    np.testing.assert_allclose(f.gradient(W.astype(dtype)), gradient, atol=tolerance / 100)
    advanced = passes.advance(f.shards.chunks[0], PLAIN, W.astype(dtype), U.astype(dtype), 0)
    np.testing.assert_allclose(advanced.lower[-1], G @ U, atol=tolerance)


def test_a_weight_counts_as_repeated_rows():
    repeats = 1 + np.arange(ROWS) % 4
    weighted, repeated = objective(weights=repeats * 1.0), objective(rows=np.repeat(range(ROWS), repeats))
    np.testing.assert_allclose(weighted.at(W).solution.upper, repeated.at(W).solution.upper, atol=1e-13)
    np.testing.assert_allclose(weighted.gradient(W), repeated.gradient(W), atol=1e-14)


@pytest.mark.parametrize("alpha", [0.0, 0.01, 100.0])
def test_outputs_sum_to_one(alpha):
    np.testing.assert_allclose((design(W) @ objective(alpha).at(W).solution.upper).sum(1), 1, rtol=0, atol=1e-14)


def test_reconstruction_and_the_sign_of_a_unit_leave_the_solution_alone():
    plain = objective().at(W).solution
    np.testing.assert_allclose(objective(gamma=0.7).at(W).solution.upper[:, :CLASSES], plain.upper, atol=1e-14)
    assert objective().at(W * [1, -1, 1, 1, 1, 1]).solution.loss == pytest.approx(plain.loss, abs=1e-14)


def test_a_refit_without_a_row_gives_its_leave_one_out_output():
    G, U = design(W), objective(0.01).at(W).solution.upper
    A = G.T @ G + ROWS * 0.01 * penalty(WIDTH)
    for i in 0, 17, 39:
        refit = objective(0.01 * ROWS / (ROWS - 1), rows=np.delete(range(ROWS), i)).at(W).solution.upper
        shortcut = T[i] + (G[i] @ U - T[i]) / (1 - G[i] @ np.linalg.solve(A, G[i]))
        np.testing.assert_allclose(G[i] @ refit, shortcut, rtol=0, atol=1e-13)


def test_the_automatic_penalty_has_the_best_generalised_cross_validation_score():
    def score(alpha):
        hat = G @ np.linalg.solve(G.T @ G + ROWS * alpha * penalty(WIDTH), G.T)
        return ((hat @ y - y) ** 2).mean() / (1 - 1.4 * np.trace(hat) / ROWS) ** 2

    G, choices = design(W), np.geomspace(1e-4, 10, 30)
    H, y = G[:, :-1], G[:, :1] + 0.3 * np.random.default_rng(1).normal(size=(ROWS, 1))
    sums = Moments(np.float64(ROWS), H.sum(0), y.sum(0), (y**2).sum(), H.T @ y, (H.T @ H,))
    assert choices[0] < best_alpha(sums, ROWS, choices) == min(choices, key=score) < choices[-1]


def test_a_wide_module_without_a_penalty_interpolates():
    wide = np.random.default_rng(1).normal(size=(len(W), 100))
    np.testing.assert_allclose(design(wide) @ objective(0.0).at(wide).solution.upper, T, atol=1e-9)


@PENALTIES
def test_the_loss_falls_at_every_step(alpha, gamma):
    losses = [point.solution.loss for point in descend(objective(alpha, gamma), W, 10)]
    assert len(losses) == 11
    assert (np.diff(losses) < 0).all()


@pytest.mark.parametrize("init", ["previous", "rbm", "random", "mixed"])
def test_a_deeper_fit_begins_with_the_shallower_one(init):
    deep, shallow = (
        DSNClassifier(5, depth, n_steps=2, init=init, early_stopping=False, random_state=1).fit(X, LABELS)
        for depth in (3, 2)
    )
    assert len(deep.modules_) == 3
    np.testing.assert_equal(deep.modules_[:2], shallow.modules_)
    np.testing.assert_array_equal(list(deep.staged_predict(X))[1], shallow.predict(X))


@pytest.mark.parametrize("n_stacked", [None, 1, 2])
def test_each_module_sees_the_input_and_the_raw_outputs_below(n_stacked):
    y = 50 + 7 * np.sin(X[:, :2])
    model = DSNRegressor(5, 4, n_steps=1, n_stacked=n_stacked, rbm=False, validation_fraction=None, random_state=0)
    below = []
    for (w, u), staged in zip(model.fit(X, y).modules_, model.staged_predict(X), strict=True):
        Z = np.column_stack([(X - X.mean(0)) / X.std(0), *below[-(n_stacked or 9) :], np.ones(ROWS)])
        below.append(np.c_[expit(Z @ w), np.ones(ROWS)] @ u)
        np.testing.assert_allclose(staged, y.mean(0) + y.std(0) * below[-1], rtol=1e-12)
    assert len(below) == 4


@pytest.mark.parametrize("dtype, tolerance", [("float64", 1e-10), ("float32", 1e-4)])
def test_repeated_and_dead_units_give_the_least_squares_fit(dtype, tolerance):
    singular = np.c_[np.tile(W, 20), np.zeros((len(W), 2)), np.eye(len(W))[:, -1:] * [800, -800]]
    solution, G = objective(0.0).at(singular.astype(dtype)).solution, design(singular)
    np.testing.assert_allclose(G @ solution.upper, G @ np.linalg.pinv(G, 1e-10) @ T, atol=tolerance)
    assert 0 < solution.alpha < 1e3 * np.finfo(dtype).eps
    assert abs(solution.upper).max() < 3


def test_the_penalty_rises_until_the_matrix_is_definite():
    flaw = 1e-6  # rounding has made an eigenvalue negative
    gram = np.array([[1, 1 + flaw], [1 + flaw, 1]])
    sums = Moments(1.0, np.zeros(2), np.zeros(1), 1.0, np.array([[0.5], [0.5 + flaw]]), (gram,))
    solution = solve(sums, np.zeros(2, np.float32), flaw)
    assert 2 * flaw < solution.alpha < 10 * flaw
    assert abs(solution.upper).max() < 1
