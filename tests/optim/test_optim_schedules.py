import copy

import numpy as np
import pytest

import graphdl as gd
from graphdl import optim
from graphdl.optim import lr_scheduler as schedules

pytestmark = pytest.mark.gpu

T = np.arange(12)


def warm_up_then_cosine(opt):
    warm_up, cosine = schedules.LinearLR(opt, 0, 1, 4), schedules.CosineAnnealingLR(opt, 8)
    return schedules.SequentialLR(opt, [warm_up, cosine], [4])


# Each schedule, and its rates from a base rate of 2.
SCHEDULES = [
    (lambda opt: schedules.StepLR(opt, 3, 0.5), 2 * 0.5 ** (T // 3)),
    (lambda opt: schedules.MultiStepLR(opt, [2, 7]), [2] * 2 + [0.2] * 5 + [0.02] * 5),
    (lambda opt: schedules.ExponentialLR(opt, 0.9), 2 * 0.9**T),
    (lambda opt: schedules.InverseTimeLR(opt, 4), 8 / (4 + T)),
    (lambda opt: schedules.CosineAnnealingLR(opt, 8, 0.5), 0.5 + 1.5 * np.cos(np.pi * T / 16) ** 2),
    (lambda opt: schedules.LinearLR(opt, 0.25, 1, 3), [0.5, 1, 1.5] + [2] * 9),
    (lambda opt: schedules.LambdaLR(opt, lambda t: gd.minimum(t + 1, 3)), [2, 4] + [6] * 10),
    (warm_up_then_cosine, np.where(T < 4, T / 2, 2 * np.cos(np.pi * (T - 4) / 16) ** 2)),
]


def sgd(*rates):
    return optim.SGD([{"params": gd.Variable(0.0), "lr": rate} for rate in rates])


def test_closed_forms(run):
    made = [make(sgd(2)) for make, _ in SCHEDULES]

    @run
    def step():
        rates = gd.stack([schedule.optimizer.lr for schedule in made])
        for schedule in made:
            schedule.step()
        return rates

    found = np.transpose([step().numpy() for _ in T])
    np.testing.assert_allclose(found, [rates for _, rates in SCHEDULES], atol=1e-14)
    assert made[0].last_epoch == 12 and getattr(step, "compilations", 1) == 1


def test_a_schedule_runs_in_a_native_loop_and_between_calls(backend):
    opt = sgd(1, 4)
    schedule = schedules.ExponentialLR(opt, 0.5)
    a, b = (group["params"][0] for group in opt.param_groups)

    @gd.compile(backend=backend)
    def step(x):
        (x * (a + b)).backward()
        opt.step()
        schedule.step()

    step.scan(np.ones(2))
    schedule.step()
    step.scan(np.ones(2))
    assert a.item() == -(1 + 1 / 2 + 1 / 8 + 1 / 16) and b.item() == 4 * a.item() and step.compilations == 1


def test_schedules_multiply_and_follow_a_rate_set_by_hand(run):
    opt = sgd(2)
    both = schedules.LinearLR(opt, 0, 1, 4), schedules.ExponentialLR(opt, 0.9)
    step = run(lambda: [schedule.step() for schedule in both])
    for t in range(1, 7):
        step()
        assert opt.lr == pytest.approx(2 * min(t / 4, 1) * 0.9**t)
    opt.lr = 1
    step()
    assert opt.lr == pytest.approx(0.9)


@pytest.mark.parametrize("mode, sign, offset", [("min", 1, 0), ("max", -1, 0), ("min", 1, -10)])
def test_plateau(run, mode, sign, offset):
    opt = sgd(1)
    schedule = schedules.ReduceLROnPlateau(opt, mode, factor=0.5, patience=1, cooldown=1, min_lr=0.2)
    step, rates = run(schedule.step), []
    for metric in [3, 2, 2 - 1e-5, np.nan, 2, 2, 2, 1, 1, 1, 1, 1, 1]:
        step(float(sign * metric + offset))
        rates.append(opt.lr)
    assert rates == [1] * 3 + [0.5] * 3 + [0.25] * 3 + [0.2] * 4


def test_bad_schedules_are_refused():
    opt = sgd(1)
    with pytest.raises(ValueError, match="step_size"):
        schedules.StepLR(opt, 0)
    with pytest.raises(ValueError, match="milestone"):
        schedules.SequentialLR(opt, [schedules.StepLR(opt, 1)], [3])
    with pytest.raises(ValueError, match="2 functions for 1 groups"):
        schedules.LambdaLR(opt, [abs, abs])


@pytest.mark.parametrize("copied", [False, True])
def test_a_group_added_later_goes_on_from_its_own_rate(run, copied):
    schedule = schedules.ExponentialLR(sgd(8), 0.5)
    schedule = copy.deepcopy(schedule) if copied else schedule
    step = run(lambda: schedule.step())
    step()
    schedule.optimizer.add_param_group({"params": gd.Variable(0.0), "lr": 3})
    step()
    step()
    assert schedule.get_last_lr() == [1, 0.75]


def test_each_group_has_its_function_after_a_warm_up_of_no_steps(run):
    opt = sgd(1, 2)
    phases = schedules.LinearLR(opt, 0, total_iters=0), schedules.LambdaLR(opt, [lambda t: t + 1, lambda t: 0.5**t])
    schedule = schedules.SequentialLR(opt, phases, [0])
    assert schedule.get_last_lr() == [1, 2]
    run(schedule.step)()
    assert schedule.get_last_lr() == [2, 1]


def test_a_step_to_a_negative_rate_is_refused_and_changes_nothing(run):
    schedule = schedules.LambdaLR(sgd(1, 1), [lambda t: 1 + t, lambda t: 1 - t])
    step = run(schedule.step)
    step()
    with pytest.raises(ValueError, match="lr must"):
        step()
    assert schedule.get_last_lr() == [2, 0] and schedule.last_epoch == 1
