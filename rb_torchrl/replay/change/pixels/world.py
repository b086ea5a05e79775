"""How motion goes with actions and rewards in one world, and tests of new rows against that."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from rb_torchrl.replay.change.pixels.motion import FEATURES

# The ridge penalty, in rows.
RIDGE = 100.0
# Rows lose their weight in the model over about this many later ones, as the game moves on.
HORIZON = 50_000
# The links that are tested: the strongest few, unless they explain a small share of what the best
# does, or hardly more than chance, which explains up to one row for each feature.
LINKS, WEAKEST, CHANCE = 4, 0.15, 1.5 * FEATURES
# The newest rows are tested over each of these lengths.
WINDOWS = (256, 512, 1024, 2048, 3072)
# A link has turned when it is this many standard errors past zero, and this share of its old size.
ERRORS, SIZE = 5.0, 0.25
# Standard errors come from sums of this many rows, since actions may be held for a while.
CHUNK = 8


class Link(NamedTuple):
    """`motion @ weights` rises by one for each unit of `targets @ contrast`."""

    weights: np.ndarray
    contrast: np.ndarray

    def reversed(self) -> "Link":
        return Link(-self.weights, self.contrast)


class World:
    """A ridge regression from motion to the *targets*: the action, the one before, the reward."""

    def __init__(self, name: int, targets: int) -> None:
        self.name = name
        # Sums of products of a constant, the motion and the targets.
        self.moments = np.zeros((1 + FEATURES + targets,) * 2)
        # The link that turned, if this world has ended.
        self.broken = Link(np.zeros(FEATURES, np.float32), np.zeros(targets, np.float32))

    @property
    def rows(self) -> float:
        return self.moments[0, 0]

    def learn(self, motion: np.ndarray, targets: np.ndarray) -> None:
        rows = np.hstack([np.ones((len(motion), 1)), motion, targets], dtype=np.float32)
        self.moments *= np.exp(-len(rows) / HORIZON)
        self.moments += rows.T @ rows

    def ends_at(self, motion: np.ndarray, targets: np.ndarray) -> int | None:
        """If some link has turned in these rows, note it and give the row where it did."""
        for weights, contrasts in self._links():
            seen, meant = motion @ weights, targets @ contrasts
            for window in _windows(len(motion)):
                # Only some controls may be reversed, so take the mixture that has turned most.
                products = seen[-window:].T @ (meant[-window:] - meant[-window:].mean(0))
                mixture = np.linalg.eigh(products + products.T)[1][:, 0]
                link = Link(weights @ mixture, contrasts @ mixture)
                row = _holds_from(-seen @ mixture, link.contrast, targets, window, ERRORS)
                if row is not None:
                    self.broken = link
                    return row
        return None

    def returns_at(self, motion: np.ndarray, targets: np.ndarray, errors: float) -> int | None:
        """If the link that turned holds again in these rows, the row where it began to."""
        seen, contrast = motion @ self.broken.weights, self.broken.contrast
        found = (_holds_from(seen, contrast, targets, w, errors) for w in _windows(len(motion)))
        return next((row for row in found if row is not None), None)

    def _links(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each kind of target, its canonical links as the columns of two matrices."""
        if self.rows < CHANCE:
            return
        sums = self.moments[0, 1:]
        scatter = self.moments[1:, 1:] - np.outer(sums, sums) / self.rows
        across, among = scatter[:FEATURES, FEATURES:], scatter[FEATURES:, FEATURES:]
        weights = np.linalg.solve(scatter[:FEATURES, :FEATURES] + RIDGE * np.eye(FEATURES), across)
        for columns in np.split(np.eye(len(among)), [len(among) // 2, -1], axis=1):
            spread, axes = np.linalg.eigh(columns.T @ among @ columns)
            varies = spread > 1e-4 * spread.max(initial=0) + 1e-6
            white = columns @ axes[:, varies] / np.sqrt(spread[varies])
            explained, axes = np.linalg.eigh(white.T @ across.T @ weights @ white)
            least = max(WEAKEST * explained.max(initial=0), CHANCE / self.rows)
            if len(best := np.flatnonzero(explained > least)[-LINKS:]):
                contrasts = white @ axes[:, best] * np.sqrt(self.rows)
                link = weights @ contrasts / explained[best]
                yield link.astype(np.float32), contrasts.astype(np.float32)

    def state_dict(self) -> dict[str, np.ndarray]:
        state = {"name": self.name, "moments": self.moments} | self.broken._asdict()
        return {name: np.array(value) for name, value in state.items()}

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> Self:
        world = cls(int(state["name"]), 0)
        world.moments = np.array(state["moments"])
        world.broken = Link(np.array(state["weights"]), np.array(state["contrast"]))
        return world


def _windows(rows: int) -> list[int]:
    return [window for window in WINDOWS if window <= rows]


def _holds_from(
    seen: np.ndarray, contrast: np.ndarray, targets: np.ndarray, window: int, errors: float
) -> int | None:
    """If `seen` clearly rises with a contrast in the last `window` rows, the row where it began."""
    pair = np.array([seen, targets @ contrast], float)
    pair -= pair[:, -window:].mean(1, keepdims=True)
    if not _is_clear(pair[:, -window:], errors):
        return None
    # A policy ties each action to the one before, so the other targets must not explain it.
    others = targets[:, contrast == 0].astype(float)
    others -= others[-window:].mean(0)
    pair -= (others @ np.linalg.lstsq(others[-window:], pair[:, -window:].T, rcond=None)[0]).T
    if not _is_clear(pair[:, -window:], errors):
        return None
    return int(np.append(0, pair.prod(0).cumsum()[:-1]).argmin())


def _is_clear(pair: np.ndarray, errors: float) -> bool:
    seen, meant = pair
    chunks = (seen * meant).reshape(-1, CHUNK).sum(1)
    return bool(chunks.sum() > max(errors * np.sqrt(chunks @ chunks), SIZE * (meant @ meant), 1))
