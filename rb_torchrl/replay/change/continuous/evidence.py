"""Which rows and outcomes count as evidence in a comparison, and how they are weighed."""

import numpy as np

from rb_torchrl.replay.change.continuous.model import Scale, goal_variables
from rb_torchrl.replay.change.continuous.samples import MOST, join, take, thin
from rb_torchrl.replay.change.interface import Transitions

# A goal that an episode keeps is one sample, however many rows it has. A change needs this many.
GOALS = 4


def _apart_from_goals(new: Transitions, old: Transitions) -> np.ndarray:
    """Which outcomes can be told apart from the effect of a goal that was not seen before."""
    both, moving = join(new, old), new.next_state.shape[1]
    held = goal_variables(both)
    goals = (both.state[:, held] * np.sqrt(2.0 + held)).sum(1)
    here, there = (np.unique(part) for part in np.split(goals, [len(new.row)]))
    outcomes = np.ones(moving + new.reward.shape[1], bool)
    if len(here) < GOALS and not np.isin(here, there).all():
        # Many old goals show how a goal moves the state, if it does at all.
        outcomes[moving if len(there) >= GOALS else 0 :] = False
    return outcomes


def _jolted(new: Transitions, old: Transitions, scale: Scale) -> np.ndarray:
    """Which state variables mostly rest, and otherwise move by all kinds of amounts.

    Such are contact forces and the place of a pushed object, which move in unpredictable bursts.
    """
    both, moving = join(old, new), new.next_state.shape[1]
    moves = (both.next_state - both.state[:, :moving]) * scale.factor[len(scale.weight) :][:moving]
    moves -= np.median(moves[: len(old.row)], axis=0)
    # On this scale small moves count in twentieths of the spread, and large ones in tenths of
    # their own size.
    steps = np.rint(10 * np.arcsinh(2 * moves))
    amounts = 1 + np.count_nonzero(np.diff(np.sort(steps, axis=0), axis=0), axis=0)
    return ((steps[: len(old.row)] == 0).mean(0) > 0.7) & (amounts > 8)


def stretched(scale: Scale, new: Transitions, old: Transitions) -> Scale:
    """The scale, with more weight on a state variable that tells most new rows from the old.

    A robot on its back differs in one variable of many, and yet its motors work the other way.
    """
    states = new.state.shape[1]
    here, there = (scale(rows)[0][:, :states] / scale.weight[:states] for rows in (new, old))
    between = (here.mean(0) - there.mean(0)) ** 2 / 4
    variance = between + (here.var(0) + there.var(0)) / 2 + 1e-3
    # A variable that only counts the time tells all rows apart, and explains nothing.
    counts = (np.diff(old.state, axis=0) > 0).all(0)
    shares = np.where(counts, 0, between / variance)
    if shares.max(initial=0) < 0.5:
        return scale
    weight, at = scale.weight.copy(), shares.argmax()
    weight[at] = max(weight[at], 1.5 * shares[at] / np.sqrt(variance[at]))
    return scale._replace(weight=weight)


def comparable(new: Transitions, old: Transitions) -> tuple[Transitions, Transitions]:
    """Leave out new rows far beyond all old states, and groups that only one side has."""
    if len(old.row) >= MOST:
        low, high = old.state.min(0), old.state.max(0)
        reach = (high - low) / 2
        new = take(new, ((new.state >= low - reach) & (new.state <= high + reach)).all(1))
    if new.group is None or old.group is None or 2 * len(np.unique(old.group)) > len(old.group):
        return new, old  # Groups that hardly repeat are ignored.
    return take(new, np.isin(new.group, old.group)), take(old, np.isin(old.group, new.group))


def testable(new: Transitions, old: Transitions, scale: Scale) -> np.ndarray:
    """Which outcomes can show a change."""
    outcomes = _apart_from_goals(thin(new, MOST), old)
    outcomes[: new.next_state.shape[1]] &= ~_jolted(new, old, scale)
    return outcomes
