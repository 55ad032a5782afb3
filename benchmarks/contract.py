"""The long forms of two tests: every allocation fails in turn, and many random models train.

python3 -m benchmarks contract [MODELS]
"""

from __future__ import annotations

import gc
import logging
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.support import allocations, random_models
from tests.support.cluster import Cluster


def silence_the_log() -> None:
    logging.getLogger('mmoom').setLevel(logging.CRITICAL)


def main() -> None:
    count = int(sys.argv[1]) if sys.argv[1:] else 200
    silence_the_log()
    print('| Run | Allocations | Clean weights | Stopped, with the cause |\n|---|---|---|---|')
    for name in allocations.RUNS:
        gc.freeze()  # each rescue collects garbage, which is slow over all that was imported
        ends = allocations.sweep(name)
        print(
            f'| {name} | {sum(ends.values())} | {ends["clean"]} | {ends["stopped"]} |', flush=True
        )
    exact = sum(random_models.check(seed) for seed in range(count))
    print(f'\nOne rank: {exact} of {count} random models were called exact, and were.', flush=True)
    with tempfile.TemporaryDirectory() as folder, closing(Cluster(2, Path(folder))) as cluster:
        cluster.run(silence_the_log)
        # One job for each model, since a long job is taken for a hang.
        exact = sum(
            cluster.run(random_models.check, seed=seed, ranks=2)[0] for seed in range(count)
        )
    print(f'Two ranks: {exact} of {count}.')


if __name__ == '__main__':
    main()
