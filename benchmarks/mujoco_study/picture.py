"""The README's picture: a reversed motor and its return, and the regret over all changes."""

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from benchmarks.mujoco_study import scores
from benchmarks.mujoco_study.samplers import TITLES, kind_of

COLOURS = {
    "default": "#0072b2",
    "unprioritized": "#56b4e9",
    "geometric": "#e69f00",
    "uniform": "#d55e00",
    "oracle": "black",
}
CURVES, POINTS = ("oracle", "uniform", "geometric", "default"), 20
LABELS = TITLES | {"default": "this sampler", "unprioritized": "this, with alpha=0"}


def draw(trees, names, path):
    figure = Figure((9, 3.3), dpi=130, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    _curves(left, trees, names)
    _regrets(right, trees, names)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
    Image.open(path).convert("RGB").quantize(128).save(path, optimize=True)


def _curves(axes, trees, names):
    length, by_kind = trees[0].length, {kind_of(name): name for name in names}
    bins = np.array_split(np.arange(2 * length), min(POINTS, length))
    for kind in filter(by_kind.get, CURVES):
        rewards = np.mean([tree.rewards("reversed", by_kind[kind]) for tree in trees], 0)
        style = (
            {"lw": 1, "ls": "--"} if kind == "oracle" else {"lw": 2.5 if kind == "default" else 1.5}
        )
        points = np.array([(steps.mean(), rewards[steps].mean()) for steps in bins])
        axes.plot(*points.T, color=COLOURS[kind], label=LABELS[kind], **style)
    axes.axvspan(0, length, color="0.94", zorder=0)
    for middle, words in ((0.25, "a motor is reversed"), (0.75, "it is put right")):
        axes.text(middle, 0.98, words, transform=axes.transAxes, ha="center", va="top")
    axes.margins(y=0.12)
    axes.set(xlim=(0, 2 * length), xlabel="steps since the change", ylabel="reward a step")
    axes.set_title(f"SAC on MuJoCo, mean of {len(trees)} runs", loc="left")
    axes.legend(loc="lower right", frameon=False, reverse=True)


def _regrets(axes, trees, names):
    regret = {n: scores.mean(each.mean(0)) for n, each in scores.regrets(trees, names).items()}
    for name, (mean, low, high) in sorted(regret.items(), key=lambda item: -item[1][0]):
        colour, errors = COLOURS.get(kind_of(name), "0.7"), [[mean - low], [high - mean]]
        axes.barh(LABELS[kind_of(name)], mean, xerr=errors, color=colour, error_kw={"lw": 1})
    axes.set_xlabel("reward a step lost to the oracle")
    axes.set_title("Regret over five changes", loc="left")
