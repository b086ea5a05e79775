"""Rewards, regrets and their tables. A bootstrap resamples whole trees, so it is paired."""

import numpy as np

from benchmarks.mujoco_study.samplers import RIVALS, TITLES, kind_of
from rb_torchrl.studies.statistics import interval

# Each change's branch, and which stretch of `length` steps is scored.
CHANGES = {
    "reversed motor": ("reversed", 0),
    "its return": ("reversed", 1),
    "dead motor": ("dead", 0),
    "turned reward": ("turned", 0),
    "drift": ("drift", 0),
}


def reward(trees, sampler, branch, stretch=0):
    """Each tree's mean reward a step."""
    return np.array(
        [tree.rewards(branch, sampler).reshape(-1, tree.length)[stretch].mean() for tree in trees]
    )


def rewards(trees, sampler):
    """[changes, trees]"""
    return np.array([reward(trees, sampler, *scored) for scored in CHANGES.values()])


def tuning_scores(trees, candidates):
    return {name: rewards(trees, name).mean() for name in candidates}


def regrets(trees, names):
    """By sampler, the reward a step that it falls short of the oracle: [changes, trees]."""
    oracle = rewards(trees, "oracle")
    return {name: oracle - rewards(trees, name) for name in names if name != "oracle"}


def paired(statistic, *samples):
    """`statistic` of the samples' means, and its 95% interval."""
    samples = np.array(samples)

    def of_trees(chosen, axis):
        return statistic(*samples[:, chosen.astype(int)].mean(axis))

    return interval(np.arange(samples.shape[1]), statistic=of_trees)


def mean(sample):
    return paired(lambda value: value, sample)


def over_best(own, *rivals):
    """The best rival is chosen anew in each resample."""
    return own / np.min(rivals, 0)


def less_best(own, *rivals):
    return own - np.min(rivals, 0)


def tuning_table(tried):
    return _table("Tuning: reward a step", tried, [[f"{score:.2f}" for score in tried.values()]])


def tables(trees, names):
    regret, tasks = regrets(trees, names), np.array([tree.task for tree in trees])
    by_change = {n: [*each, each.mean(0)] for n, each in regret.items()}
    by_task = {
        name: [each.mean(0)[tasks == task] for task in dict.fromkeys(tasks)]
        for name, each in regret.items()
    }
    header = ["", *CHANGES, "all changes"]
    oracle = ["the oracle's reward", *(f"{each.mean():.2f}" for each in rewards(trees, "oracle"))]
    yield _table("Regret", header, [[*oracle, ""], *_regret_rows(by_change)])
    yield _table("Regret beside the best rival's", ["", "ratio", "difference"], _ratios(regret))
    yield _table("Share of the oracle's gain over uniform replay", *_shares(regret))
    yield _table("Regret by task", ["", *dict.fromkeys(tasks)], _regret_rows(by_task))

    uniform, rows = reward(trees, "uniform", "none"), []
    for name in regret:
        own = reward(trees, name, "none")
        rows.append([_title(name), f"{own.mean():.2f}", _cell(mean(own - uniform))])
    yield _table("Without a change", ["", "reward a step", "gain over uniform replay"], rows)
    yield _table(
        "What the default found", ["", "runs that found any", "median rows"], _finds(trees)
    )


def _regret_rows(columns):
    return [[_title(name), *(_cell(mean(each)) for each in own)] for name, own in columns.items()]


def _ratios(regret):
    """Over all changes. In a single one a rival's regret can be nothing, and a ratio is noise."""
    overall = {name: each.mean(0) for name, each in regret.items()}
    rivals = [each for name, each in overall.items() if kind_of(name) in RIVALS]
    for name, own in overall.items():
        if kind_of(name) not in RIVALS:
            yield [_title(name), *(_cell(paired(f, own, *rivals)) for f in (over_best, less_best))]


def _shares(regret):
    def share(name, changes):
        own, uniform = (regret[each][changes].mean(0) for each in (name, "uniform"))
        return _cell(paired(lambda own, uniform: 1 - own / uniform, own, uniform))

    ours = [name for name in regret if kind_of(name) not in RIVALS]
    rows = [[_title(name), share(name, slice(2)), share(name, slice(None))] for name in ours]
    return ["", "reversed motor and its return", "all changes"], rows


def _finds(trees):
    for title, (branch, stretch) in (CHANGES | {"no change": ("none", 0)}).items():
        delays = []
        for tree in trees:
            start = tree.trunk + stretch * tree.length
            found = [c["found"] - start for c in tree.result(branch, "default")["changes"]]
            delays += [delay for delay in found if 0 < delay <= tree.length][:1]
        yield [
            title,
            f"{len(delays)} of {len(trees)}",
            f"{np.median(delays):.0f}" if delays else "",
        ]


def _title(name):
    return TITLES[kind_of(name)]


def _cell(estimate):
    return "{:.2f} [{:.2f}, {:.2f}]".format(*estimate)


def _table(title, header, rows):
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"### {title}", "", *lines])
