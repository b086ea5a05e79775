"""The settings that a grid and a random search try."""

import math
from collections.abc import Mapping
from itertools import product
from typing import Any


def grid_points(grid: Mapping[str, list[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in product(*grid.values())]


def random_points(space: Mapping[str, Any], budget: int) -> list[dict[str, Any]]:
    """The first `budget` distinct points of a scrambled Sobol sequence, or all that there are.

    Such points cover each setting's values evenly, and a larger budget keeps the earlier ones.
    """
    from scipy.stats import qmc  # It takes a second to import, which a grid need not wait for.

    names = sorted(space)
    points: dict[str, dict[str, Any]] = {}
    for quantiles in qmc.Sobol(len(names), rng=0).random_base2(budget.bit_length() + 6):
        drawn = {name: _value(space[name], q) for name, q in zip(names, quantiles, strict=True)}
        points.setdefault(repr(drawn), {name: drawn[name] for name in space})
        if len(points) == budget:
            break
    return list(points.values())


def _value(choices: list[Any] | dict[str, list[float]], quantile: float) -> Any:
    if isinstance(choices, list):
        return choices[int(quantile * len(choices))]
    ((kind, (low, high)),) = choices.items()
    value = low + quantile * (high - low) if kind == "uniform" else low * (high / low) ** quantile
    short = min(max(float(f"{value:.3g}"), low), high)  # three digits read well in a table
    return int(short) if short == int(short) else short


def check_choices(choices: Any, where: str) -> None:
    """Refuse anything but a list of values or a range."""
    match choices:
        case [_, *_]:
            return
        case {"uniform": [int() | float() as low, int() | float() as high], **rest}:
            if not rest and -math.inf < low < high < math.inf:
                return
        case {"log_uniform": [int() | float() as low, int() | float() as high], **rest}:
            if not rest and 0 < low < high < math.inf:
                return
    raise ValueError(
        f"{where} is {choices!r}; give a list of values, {{uniform: [low, high]}} or "
        "{log_uniform: [low, high]}, with low below high and, on a log scale, above 0"
    )
