"""What the scripts that compare graphdl with its peers share: the command line, the clock and the report.

Each contender has a process of its own. They take short turns while the others are stopped, so that all meet the same
machine, whose speed may change from second to second, and no idle threads spin in another's time.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import statistics
import sys
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

_SECONDS_A_TURN = 0.05
_ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Entry(NamedTuple):
    """One contender's form of a workload. What the first two runs return is compared between the contenders."""

    run: Callable[[], Any]
    steps: int = 1  # in each run


Prepare = Callable[[str, str], Entry]
"""Takes the names of a contender and of a workload."""


def _numbers(result: Any) -> list[float]:
    if isinstance(result, list | tuple):
        return [x for item in result for x in _numbers(item)]
    array = result.detach().numpy() if hasattr(result, "detach") else result
    return [] if result is None else np.ravel(array)[:1000].tolist()


def _turn(entry: Entry) -> tuple[float, float]:
    """The seconds of a step by the clock, and in CPU time of all threads."""

    def repeat(seconds: float) -> tuple[float, float]:
        start, cpu_start, steps = time.perf_counter(), time.process_time(), 0
        while time.perf_counter() - start < seconds or not steps:
            entry.run()
            steps += entry.steps
        return (time.perf_counter() - start) / steps, (time.process_time() - cpu_start) / steps

    warming = repeat(_SECONDS_A_TURN / 5)
    return warming if warming[0] * entry.steps > 2 * _SECONDS_A_TURN else repeat(_SECONDS_A_TURN)


def _serve(pipe: Any, prepare: Prepare, contender: str) -> None:
    """The name of a workload prepares it, and None asks for a turn."""
    while True:
        try:
            workload = pipe.recv()
        except EOFError:
            return
        if workload:
            entry, start = prepare(contender, workload), time.perf_counter()
            numbers = _numbers(entry.run())
            first = time.perf_counter() - start
            pipe.send((first, entry.steps, numbers + _numbers(entry.run())))
        else:
            pipe.send((*_turn(entry), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


class _Contender:
    def __init__(self, prepare: Prepare, name: str, environment: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, prepare, name))
        with mock.patch.dict(os.environ, environment):
            self._process.start()
        theirs.close()

    def ask(self, workload: str | None = None) -> Any:
        assert self._process.pid
        os.kill(self._process.pid, signal.SIGCONT)
        self._pipe.send(workload)
        answer = self._pipe.recv()
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer

    def end(self) -> None:
        self._pipe.close()
        if self._process.pid and self._process.is_alive():
            os.kill(self._process.pid, signal.SIGCONT)
        self._process.join()


def _compete(workload: str, contenders: dict[str, _Contender], seconds: float) -> float:
    """Prints a table, and gives the largest difference between results, as a share of the largest result."""
    starts = {name: contender.ask(workload) for name, contender in contenders.items()}
    rounds: list[dict[str, Any]] = []
    end = time.perf_counter() + seconds * len(contenders)
    while len(rounds) < 3 or time.perf_counter() < end:
        rounds.append({name: contender.ask() for name, contender in contenders.items()})

    print(f"\n{workload:<28}{'step (us)':>12}{'CPU (us)':>12}{'compile (s)':>13}{'peak (MB)':>11}")
    times = {name: statistics.median(turns[name][0] for turns in rounds) for name in contenders}
    for name, (first, steps, _) in starts.items():
        cpu, extra = statistics.median(turns[name][1] for turns in rounds), max(first - steps * times[name], 0)
        print(f"{name:<28}{1e6 * times[name]:>12.1f}{1e6 * cpu:>12.1f}{extra:>13.2f}{rounds[-1][name][2]:>11.0f}")
    peers = [name for name in contenders if not name.startswith("graphdl")]
    for ours in (name for name in contenders if peers and name not in peers):
        best = min(
            (name for name in peers if "scan" in ours or "scan" not in name), key=times.__getitem__, default=peers[0]
        )
        low, middle, high = statistics.quantiles(turns[best][0] / turns[ours][0] for turns in rounds)
        print(f"  {ours} is {middle:.2f}x as fast as {best}; half of {len(rounds)} rounds gave {low:.2f} to {high:.2f}")
    results = np.array([numbers for _, _, numbers in starts.values()])
    return float(np.ptp(results, axis=0).max() / np.abs(results).max()) if results.size else 0.0


def main(
    description: str | None,
    workloads: Collection[str],
    contenders_for: Callable[[str], list[str]],
    prepare: Prepare,
    on_one_core: Collection[str] = (),
) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(workloads), help=f"by default {', '.join(workloads)}")
    parser.add_argument("--only", nargs="+", help="some of the contenders")
    parser.add_argument("--seconds", type=float, default=2.0, help="how long each contender is timed")
    parser.add_argument("--reuse", action="store_true", help="keep the processes, whose memory and code then add up")
    options = parser.parse_args()
    running: dict[tuple[str, bool], _Contender] = {}
    try:
        for workload in options.workloads:
            names = [name for name in contenders_for(workload) if name in (options.only or [name])]
            if not names:
                parser.error(f"the contenders in {workload} are {', '.join(contenders_for(workload))}")
            alone = workload in on_one_core
            while running and not options.reuse:
                running.popitem()[1].end()
            for name in (name for name in names if (name, alone) not in running):
                running[name, alone] = _Contender(prepare, name, _ONE_CORE if alone else {})
            gap = _compete(workload, {name: running[name, alone] for name in names}, options.seconds)
            sys.stdout.flush()
            if not gap < 1e-3:
                sys.exit(f"the contenders do not compute the same: their results differ by {gap:.1e}")
    finally:
        for contender in running.values():
            contender.end()
