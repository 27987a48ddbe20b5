"""The planner as a pure function, against a plain simulation and against trying every plan."""

import itertools
import random
import statistics

import pytest

from torch_lrn_bn._backend.memory import planner
from torch_lrn_bn._backend.memory.schedule import Schedule, Step, Value


def random_step(seed, calls):
    """Each call makes a value from the last and maybe an earlier one, and saves some of them."""
    rng, end = random.Random(seed), 2 * calls
    inputs = [
        sorted({i - 1, rng.choice([i - 1, rng.randrange(i)])}) if i else [] for i in range(calls)
    ]
    saved = [[v for v in (*inputs[i], i) if rng.random() < 0.6] for i in range(calls)]
    values = []
    for i in range(calls):
        last = max([i] + [reader for reader in range(calls) if i in inputs[reader]])
        needs = tuple(end - call for call in reversed(range(calls)) if i in saved[call])
        cost = rng.choice([1, 2, 10, 30]) if rng.random() < 0.9 else None
        can_keep = bool(needs) or cost is None or rng.random() < 0.7
        size, work = 100 * rng.choice([1, 2, 4, 4, 8]), rng.choice([0, 0, 100])
        values.append(Value(size, (i, last), needs, tuple(inputs[i]), cost, work, can_keep))
    held = [0] * (calls + 1) + [rng.choice([100, 200]) for _ in range(calls)]
    return Step(values, held, [rng.choice([0, 100]) for _ in held], 1000)


def simulate(step, plan):
    """The peak and the cost, by going through the step and freeing what has no more readers."""
    actions = []  # the value that each makes, those that it reads, and its other bytes
    for moment, (held, work) in enumerate(zip(step.held, step.work, strict=True)):
        numbered = list(enumerate(step.values))
        actions += [(i, v.inputs, held + v.work) for i, v in numbered if moment in plan[i]]
        made = [i for i, v in numbered if v.forward[0] == moment]
        read = [
            i for i, v in numbered if moment in v.needs or v.forward[0] < moment == v.forward[1]
        ]
        actions.append((made[0] if made else None, read, held + work))
    alive, made_at, peak = {}, {}, 0
    for time, (made, read, _) in enumerate(actions):
        for value in read:
            is_overwritten = not step.values[value].can_keep and made_at[value] <= step.loss < time
            assert not is_overwritten
            alive[value, made_at[value]] = time
        if made is not None:
            made_at[made] = alive[made, time] = time
    for time, (_, _, other) in enumerate(actions):
        there = [value for (value, first), last in alive.items() if first <= time <= last]
        peak = max(peak, other + sum(step.values[value].size for value in there))
    return peak, sum(
        v.cost * len(again) for v, again in zip(step.values, plan, strict=True) if again
    )


def every_plan(step, later=()):
    if (index := len(step.values) - len(later) - 1) < 0:
        yield later
        return
    value, readers = step.values[index], zip(step.values[index + 1 :], later, strict=True)
    needs = sorted({*value.needs}.union(*(again for v, again in readers if index in v.inputs)))
    for count in range(1 if value.cost is None else len(needs) + 1):
        for again in itertools.combinations(needs, count):
            if value.can_keep or not needs or needs[0] in again:
                yield from every_plan(step, (again, *later))


@pytest.fixture(scope="module")
def small_steps():
    """Each with the peak and the cost of every plan."""
    steps = [random_step(seed, 6) for seed in range(100)]
    plans = [list(itertools.islice(every_plan(step), 2000)) for step in steps]
    few = [(step, each) for step, each in zip(steps, plans, strict=True) if len(each) < 2000]
    return [(step, {simulate(step, plan) for plan in each}) for step, each in few]


@pytest.mark.parametrize("seed", range(30))
def test_a_cheap_plan_raises_no_peak_whatever_the_loss_takes(seed):
    step = random_step(seed, 4 + seed % 8)
    loss, work = step.loss, list(step.work)
    work[loss] = 3000
    plan = planner.cheap_plan(step._replace(work=work))
    for work[loss], left in itertools.product([0, 3000, 9000], [0, 9000]):
        held = [size + left * (moment > loss) for moment, size in enumerate(step.held)]
        real = step._replace(work=work, held=held)
        assert simulate(real, plan)[0] <= simulate(real, [()] * len(plan))[0]


@pytest.mark.parametrize("seed", range(30))
def test_the_schedule_agrees_with_the_simulation(seed):
    step = random_step(seed, 25)
    most = simulate(step, [()] * 25)[0]
    for plan in (
        *(planner.plan_within(step, most * n // 4) for n in range(4)),
        planner.lean_plan(step),
        planner.cheap_plan(step),
    ):
        schedule = Schedule(step, plan)
        assert (max(schedule.memory()), schedule.cost()) == simulate(step, plan)


def test_least_is_near_the_least_of_all_plans(small_steps):
    ratios = [simulate(s, planner.plan_within(s, 0))[0] / min(found)[0] for s, found in small_steps]
    assert statistics.mean(ratios) < 1.02 and max(ratios) < 1.25


def test_a_plan_is_near_the_cheapest_that_fits(small_steps):
    costs = []
    for step, found in small_steps:
        least = simulate(step, planner.plan_within(step, 0))[0]
        for limit in {peak for peak, _ in found if peak >= least}:
            peak, cost = simulate(step, planner.plan_within(step, limit))
            assert peak <= limit
            costs.append((cost, min(cost for peak, cost in found if peak <= limit)))
    assert all(cost == 0 for cost, best in costs if best == 0)
    needed = [(cost, best) for cost, best in costs if best]
    assert len(needed) > 100 and sum(cost == best for cost, best in needed) > 0.85 * len(needed)
    assert sum(cost for cost, _ in needed) < 1.15 * sum(best for _, best in needed)


@pytest.mark.parametrize("seed", range(10))
def test_every_limit_from_the_least_on_is_met(seed):
    step = random_step(seed, 40)
    least, most = (simulate(step, plan)[0] for plan in (planner.plan_within(step, 0), [()] * 40))
    for limit in range(least, most, 700):
        plan = planner.plan_within(step, limit)
        assert simulate(step, plan)[0] <= limit and plan == planner.plan_within(step, limit)


def chain(calls):
    values = [Value(1, (i, i + 1), (2 * calls - i - 1,), (i - 1,)[:i], 1) for i in range(calls - 1)]
    return Step(values, [0] * (2 * calls + 1), [0] * (2 * calls + 1), calls)


def test_a_long_chain_is_cut_into_segments():
    peak, cost = simulate(step := chain(100), planner.plan_within(step, 22))
    assert peak <= 22 and cost <= 100


def test_the_work_grows_about_linearly(monkeypatch):
    moves, move = [], planner.Move
    monkeypatch.setattr(planner, "Move", lambda *args: moves.append(None) or move(*args))
    counts = []
    for calls in 100, 1000:
        planner.plan_within(chain(calls), calls // 3)
        counts.append(len(moves) - sum(counts))
    assert counts[1] < 25 * counts[0]


def test_a_plan_that_it_starts_from_only_gets_leaner():
    step = random_step(3, 25)
    start = planner.plan_within(step, 0)
    assert any(start) and planner.plan_within(step, 10**9, start) == start
