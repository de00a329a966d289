import random
import threading
import time

import pytest

from seglab.core.parallel import JOBS_QUEUED, parallel_map


@pytest.mark.parametrize("seed", range(4))
def test_quick_and_slow_jobs_are_each_done_once_and_in_order(seed):
    rng, done = random.Random(seed), []
    pauses = [rng.choices([0, 0.001], [30, 1])[0] for _ in range(rng.randrange(4 * JOBS_QUEUED))]

    def work(number):
        if pauses[number]:
            time.sleep(pauses[number])
        done.append(number)
        return -number

    numbers = range(len(pauses))
    assert list(parallel_map(work, numbers, 3)) == [-number for number in numbers]
    assert sorted(done) == list(numbers)


def test_jobs_go_to_other_threads():
    def work(_):
        time.sleep(0.001)
        return threading.get_ident()

    threads = list(parallel_map(work, range(3 * JOBS_QUEUED), 8))
    assert threading.get_ident() not in threads
