"""Adaptive Runge-Kutta solves in `gd.while_loop`, beside `jax.jit` and PyTorch.

PyTorch loops in Python, since its compiled loop is a prototype.
"""

import contest
import runge_kutta

CONTENDERS = {"graphdl": runge_kutta.with_graphdl, "jax": runge_kutta.with_jax, "torch": runge_kutta.with_torch}


def prepare(contender: str, problem: str) -> contest.Entry:
    return contest.Entry(CONTENDERS[contender](problem))


if __name__ == "__main__":
    contest.main(__doc__, runge_kutta.PROBLEMS, lambda problem: list(CONTENDERS), prepare)
