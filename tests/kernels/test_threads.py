"""The kernels' own threads, which they use where the compiler has no OpenMP."""

import pytest

from tests.support import finish, start

PROGRAM = """
import dataclasses, os, threading, time
import psutil, torch
from lm.kernels import cxx, library
from lm.ops.linear import linear

plan = cxx.recipe()
plain = [word for word in plan.compile if word != "-fopenmp"]
kernels = library.open_library(dataclasses.replace(plan, compile=plain, link=[*plain, "-shared"]), cuda=False)
library.library_for = lambda device: kernels
x, weight = torch.randn(300, 200), torch.randn(400, 200)
process = psutil.Process()


def multiply(count):
    library.thread_count = lambda: count
    torch.testing.assert_close(linear(x, weight, True), x @ weight.T, atol=1e-3, rtol=0)


def threads():
    return {thread.id for thread in process.threads()}


multiply(1)
before = threads()
multiply(3)
helpers = threads() - before
assert len(helpers) == 2
for count in [3, 2, 1] * 20:
    multiply(count)
assert threads() - before == helpers, "they are kept between calls"

used = time.process_time()
time.sleep(0.5)
assert time.process_time() - used < 0.1, "they sleep while they wait"

for count in (1, 3):
    child = os.fork()
    if child == 0:
        multiply(count)
        raise SystemExit  # the way out that runs destructors
    assert os.waitpid(child, 0)[1] == 0, "a forked child has a team of its own"

callers = [threading.Thread(target=multiply, args=[3]) for _ in range(3)]
for caller in callers:
    caller.start()
for caller in callers:
    caller.join()
deadline = time.monotonic() + 30
while len(threads()) > len(before | helpers) and time.monotonic() < deadline:
    time.sleep(0.01)
assert len(threads()) <= len(before | helpers), "a caller's helpers end with it"
print("done")
"""


@pytest.mark.slow
def test_threads_wait_between_calls_follow_the_count_and_survive_a_fork():
    out, err = finish(start("-c", PROGRAM))
    assert out == "done\n" and "Traceback" not in err
