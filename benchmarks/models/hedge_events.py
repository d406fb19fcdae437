"""Time predict_one + learn_one on Elec2 dicts: HedgeClassifier at its defaults, and river's adaptive tree.

python benchmarks/models/hedge_events.py           the median and the 99th percentile of an event
python benchmarks/models/hedge_events.py --long    time and memory over 10 million events, Elec2 again and again
"""

import argparse
import itertools
import resource
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np
from river.tree import HoeffdingAdaptiveTreeClassifier

from graphdl.models import HedgeClassifier
from graphdl.models.datasets import load_elec2
from graphdl.models.datasets.streams import ELEC2_FEATURES

BLOCK, REPORTS = 2000, 10
Event = tuple[dict[str, float], int]


def timed(model: Any, events: Iterable[Event], microseconds: np.ndarray) -> int:
    """Fill in the time of as many events as `microseconds` holds, and count the right predictions."""
    right, now = 0, time.perf_counter
    for i, (x, y) in zip(range(len(microseconds)), events):
        start = now()
        prediction = model.predict_one(x)
        model.learn_one(x, y)
        microseconds[i] = 1e6 * (now() - start)
        right += prediction == y
    return right


def figures(microseconds: np.ndarray, right: int) -> str:
    median, tail = np.percentile(microseconds, [50, 99])
    return f"{median:>13.1f}{tail:>11.1f}{microseconds.mean():>11.1f}{right / len(microseconds):>10.1%}"


HEADINGS = f"{'median (us)':>13}{'99% (us)':>11}{'mean (us)':>11}{'accuracy':>10}"


def compare(events: list[Event]) -> None:
    models = {
        "HedgeClassifier": HedgeClassifier(random_state=0),
        "adaptive tree": HoeffdingAdaptiveTreeClassifier(seed=0),
    }
    times, right = {name: np.empty(len(events)) for name in models}, dict.fromkeys(models, 0)
    for start in range(0, len(events), BLOCK):  # in turns, so that a busy spell of the machine hits both
        for name, model in models.items():
            right[name] += timed(model, events[start : start + BLOCK], times[name][start : start + BLOCK])
    print(f"{'':<16}{HEADINGS}")
    for name in models:
        print(f"{name:<16}{figures(times[name], right[name])}")
    ours, theirs = times.values()
    print(f"HedgeClassifier's median is {np.median(ours) / np.median(theirs):.2f} of the tree's")
    print(f"its mean includes compiling, {ours[:2].sum() / 1e6:.2f} s in the first two events")


def run_long(events: list[Event], total: int) -> None:
    model, stream = HedgeClassifier(random_state=0), itertools.cycle(events)
    microseconds = np.empty(max(1, total // REPORTS))
    print(f"{'events':>12}{HEADINGS}{'peak (MB)':>11}")
    for _ in range(REPORTS):
        line = figures(microseconds, timed(model, stream, microseconds))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        print(f"{model.n_samples_seen_:>12,}{line}{peak:>11.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--long", type=int, nargs="?", const=10_000_000, metavar="EVENTS")
    options = parser.parse_args()
    X, y = load_elec2()
    events = [(dict(zip(ELEC2_FEATURES, row)), label) for row, label in zip(X.tolist(), y.tolist())]
    if options.long:
        run_long(events, options.long)
    else:
        compare(events)


if __name__ == "__main__":
    main()
