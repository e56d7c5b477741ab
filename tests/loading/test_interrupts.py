"""Leaving a loop, by `break` or by Ctrl-C."""

import sys

import pytest

from tests import processes

# In a process of their own, where no other test has left a stream open.
LEAVING = """
import sys, threading
from ccgr_data import CCGR
from tests.loading.checks import threads_end

ds, calls = CCGR(sys.argv[1], frames=2), []
for make in (lambda: ds, lambda: ds.batches(2), lambda: ds.identity_batches(2, 2)):
    items = iter(make())
    kept = [next(items), next(items)]
    assert threading.active_count() > 1
    sys.setprofile(lambda frame, event, _: event == "c_call" and calls.append(frame.f_code.co_name))
    del items, kept
    sys.setprofile(None)
    assert threads_end()
print(set(calls))
"""

CTRL_C = """
import itertools, random, signal, sys
from ccgr_data import CCGR
from tests.loading.checks import threads_end

swallowed, caught, chance = [], 0, random.Random(0)
sys.unraisablehook = lambda event: swallowed.append(event.object)
signal.signal(signal.SIGALRM, signal.default_int_handler)  # Ctrl-C, from the kernel's timer
ds = CCGR(sys.argv[1], frames=2, subjects=[3, 164])
streams = [lambda: ds, lambda: ds.batches(2), lambda: ds.identity_batches(2, 2)]
for make, count in itertools.product(streams * int(sys.argv[2]), [2, None]):
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 0.01))
        while not swallowed:
            for _ in itertools.islice(make(), count):
                if swallowed:
                    break
    except KeyboardInterrupt:
        caught += 1
    assert not swallowed, swallowed
print(caught, threads_end())
"""


def test_dropping_a_stream_ends_its_threads_and_runs_no_finalizer(root):
    assert processes.python("-c", LEAVING, root).strip() == "{'<module>'}"


@pytest.mark.skipif(sys.platform == "win32", reason="uses a POSIX timer")
def test_no_ctrl_c_is_swallowed(root):
    assert processes.python("-c", CTRL_C, root, 50).strip() == "300 True"
