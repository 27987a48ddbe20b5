"""Times steps in turn, so that a slow spell of the machine falls on all of them."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from .steps import Step

FEWEST_ROUNDS = 5  # with fewer, even all of them may lie on one side by chance
_MOST_ROUNDS = 41
_BURST_SECONDS = 0.03


def _burst(step: Step) -> float:
    """The median over a few quick steps, or the time of one slow step."""
    times: list[float] = []
    while sum(times) < _BURST_SECONDS and len(times) < 25:
        times.append(step.once())
    return statistics.median(times)


def time_in_turns(
    steps: Mapping[str, Step],
    guard: Callable[[str], AbstractContextManager[None]],
    deadline: float,
    say: Callable[[str], None],
    rounds: int | None = None,
) -> dict[str, list[float]]:
    """Each step's seconds in each round.

    It stops where another round would pass the deadline, unless two more at most make them enough.
    The guard takes a step that fails out of `steps`.
    """
    times: dict[str, list[float]] = {name: [] for name in steps}
    names, said = list(steps), -math.inf
    for done in range(rounds or _MOST_ROUNDS) if steps else ():
        start = time.perf_counter()
        if start > said + 5:
            say(f"timing, round {done + 1}")
            said = start
        for name in names[done % len(names) :] + names[: done % len(names)]:
            if name in steps:
                with guard(name):
                    times[name].append(_burst(steps[name]))
        now = time.perf_counter()
        is_nearly_enough = 0 < FEWEST_ROUNDS - (done + 1) <= 2
        if not steps or (now + (now - start) > deadline and not is_nearly_enough):
            break
    return {name: times[name] for name in steps}


def speed_and_spread(
    stock: Sequence[float], route: Sequence[float]
) -> tuple[float, tuple[float, float]]:
    """The median of the rounds' ratios, and a range that holds the true one 19 times in 20.

    The range comes from the sign test, and so assumes nothing of the noise. For up to 8 rounds it
    runs from the least ratio to the greatest.
    """
    ratios = sorted(a / b for a, b in zip(stock, route, strict=True))
    count, left_out = len(ratios), 0
    while sum(math.comb(count, k) for k in range(left_out + 2)) <= 0.025 * 2**count:
        left_out += 1
    return statistics.median(ratios), (ratios[left_out], ratios[-1 - left_out])
