"""Train a BiLSTM tagger and a Tree-LSTM with sparse Adam on one core, in graphdl, DyNet and PyTorch.

Each runs in a process of its own, on the same random batches of UD English EWT and SST, which are not sorted by
length. The second pass over them is timed, in CPU seconds and with the work of making batches; "start" is what the
first pass took beyond that, which for graphdl is compiling. "loss" is that of a word or a tree in the second pass.
"""

import argparse
import importlib
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from sequence_tasks import sentiment, tagging

CONTENDERS = ["graphdl", "dynet", "dynet-autobatch", "torch"]
BATCHES = 1, 32
UNITS = {"tagger": "words", "tree_lstm": "trees"}
Case = tuple[str, int]


def measure(contender: str, tasks: dict[str, Any]) -> dict[Case, tuple[float, float, float]]:
    """Units a second, seconds to start and mean loss, for each model and batch size."""
    library = contender.partition("-")[0]
    if library == "dynet":
        importlib.import_module("dynet_config").set(mem=1024, random_seed=1, autobatch=contender != library)
    module, results = importlib.import_module(f"sequences_{library}"), {}
    for model, task in tasks.items():
        count = len(task[0])
        units = sum(map(len, task.sentences)) if model == "tagger" else count
        for size in BATCHES:
            train, seconds = getattr(module, model)(task), []
            for _ in range(2):
                start = time.process_time()
                loss = sum(map(train, np.split(np.arange(count), range(size, count, size))))
                seconds.append(time.process_time() - start)
            results[model, size] = units / seconds[1], max(seconds[0] - seconds[1], 0), loss / units
    return results


def report(case: Case, results: dict[str, tuple[float, float, float]]) -> None:
    print(f"\n{'{}, batch {}'.format(*case):<22}{UNITS[case[0]] + '/s':>10}{'start (s)':>11}{'loss':>8}")
    for contender, (speed, start, loss) in results.items():
        print(f"{contender:<22}{speed:>10,.0f}{start:>11.1f}{loss:>8.2f}")
    for library in "dynet", "torch":
        if "graphdl" in results and (rivals := [name for name in results if name.startswith(library)]):
            best = max(rivals, key=lambda name: results[name][0])
            print(f"  {results['graphdl'][0] / results[best][0]:.1f}x as fast as {best}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--sentences", type=int, default=512)
    parser.add_argument("--trees", type=int, default=192)
    options = parser.parse_args()
    tasks, results = {"tagger": tagging(options.sentences), "tree_lstm": sentiment(options.trees)}, {}
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    for contender in options.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[contender] = process.submit(measure, contender, tasks).result()
    for case in results[options.only[0]]:
        report(case, {contender: figures[case] for contender, figures in results.items()})


if __name__ == "__main__":
    main()
