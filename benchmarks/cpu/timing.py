"""Times several contenders in turn, so that a slow spell of the machine falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping

Step = Callable[[], object]
Timer = Callable[[], float]  # runs one burst and returns the seconds a step took

BURST_SECONDS = 0.04


def time_burst(step: Step, seconds: float = BURST_SECONDS) -> float:
    """The median over a burst of steps, but for the first, which finds the caches cold."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or (len(times) < 3 and sum(times) < 5 * BURST_SECONDS):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def timer(step: Step, seconds: float = BURST_SECONDS) -> Timer:
    return lambda: time_burst(step, seconds)


def interleave(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Each contender's median over `rounds` bursts, after one that compiles and warms it."""
    bursts = [{name: run() for name, run in timers.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(burst[name] for burst in bursts[1:]) for name in timers}


def interleave_finely(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """For short bursts: many more rounds, each held against its own pace.

    A shared core changes its speed by a third every so often, which medians taken apart do not
    cancel.
    """
    bursts = [{name: run() for name, run in timers.items()} for _ in range(30 * rounds + 1)][1:]
    paces = [statistics.geometric_mean(burst.values()) for burst in bursts]
    return {
        name: statistics.median(paces)
        * statistics.median(burst[name] / pace for burst, pace in zip(bursts, paces, strict=True))
        for name in timers
    }
