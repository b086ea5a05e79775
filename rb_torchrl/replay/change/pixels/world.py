"""How motion goes with the action and the reward in one world, and tests of new rows against it."""

from typing import NamedTuple, Self

import numpy as np

from rb_torchrl.replay.change.pixels.motion import FEATURES

# The ridge penalty, in rows.
RIDGE = 100.0
# Rows lose their weight in the model over about this many later ones, as the game moves on.
HORIZON = 50_000
# The contrasts between actions that are tested: the few that motion shows best.
CONTRASTS, WEAKEST = 4, 0.4
# The newest rows are tested over each of these lengths.
WINDOWS = (256, 512, 1024, 2048, 3072)
# A link has turned when it is this many standard errors past zero, and this share of its old size.
ERRORS, SIZE = 5.0, 0.25
# Standard errors come from sums of this many rows, since actions may be held for a while.
CHUNK = 8


class Link(NamedTuple):
    """`motion @ weights` rose by one for each unit of `targets @ contrast`."""

    weights: np.ndarray
    contrast: np.ndarray

    def reversed(self) -> "Link":
        return Link(-self.weights, self.contrast)

    def holds_from(self, motion: np.ndarray, targets: np.ndarray, window: int) -> int | None:
        """If the link clearly holds in the last `window` rows, the row where it began to."""
        seen, meant = motion @ self.weights, targets @ self.contrast
        seen, meant = seen - seen[-window:].mean(), meant - meant[-window:].mean()
        products, squares = (seen * meant)[-window:], np.square(meant[-window:])
        error = np.sqrt(np.square(products.reshape(-1, CHUNK).sum(1)).sum())
        if products.sum() <= max(ERRORS * error, SIZE * squares.sum(), 1e-6):
            return None
        return int(np.r_[0, (seen * meant).cumsum()[:-1]].argmin())


class World:
    """A ridge regression from motion to the *targets*: the action's columns, then the reward."""

    def __init__(self, name: int, targets: int) -> None:
        self.name = name
        # Sums of products of a constant, the motion and the targets.
        self.moments = np.zeros((1 + FEATURES + targets,) * 2)
        # The link that turned, if this world has ended.
        self.broken = Link(np.zeros(FEATURES), np.zeros(targets))

    @property
    def rows(self) -> float:
        return self.moments[0, 0]

    def learn(self, motion: np.ndarray, targets: np.ndarray) -> None:
        rows = np.hstack([np.ones((len(motion), 1)), motion, targets])
        self.moments *= np.exp(-len(rows) / HORIZON)
        self.moments += rows.T @ rows

    def ends_at(self, motion: np.ndarray, targets: np.ndarray) -> int | None:
        """If some link has turned in these rows, note it and give the row where it did."""
        if self.rows < WINDOWS[0]:
            return None
        for weights, contrasts in self._links():
            seen, meant = motion @ weights, targets @ contrasts
            for window in windows(len(motion)):
                products = (seen[-window:] - seen[-window:].mean(0)).T @ meant[-window:]
                mixture = np.linalg.eigh(products + products.T)[1][:, 0]
                link = Link(weights @ mixture, contrasts @ mixture)
                if (row := link.reversed().holds_from(motion, targets, window)) is not None:
                    self.broken = link
                    return row
        return None

    def returns_at(self, motion: np.ndarray, targets: np.ndarray) -> int | None:
        """If the link that turned holds again in these rows, the row where it began to."""
        found = (self.broken.holds_from(motion, targets, window) for window in windows(len(motion)))
        return next((row for row in found if row is not None), None)

    def _links(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For the action and for the reward: the canonical links, as columns of two matrices."""
        sums = self.moments[0, 1:]
        scatter = self.moments[1:, 1:] - np.outer(sums, sums) / self.rows
        across, among = scatter[:FEATURES, FEATURES:], scatter[FEATURES:, FEATURES:]
        weights = np.linalg.solve(scatter[:FEATURES, :FEATURES] + RIDGE * np.eye(FEATURES), across)
        links = []
        for columns in np.split(np.eye(len(among)), [-1], axis=1):
            spread, axes = np.linalg.eigh(columns.T @ among @ columns)
            varies = spread > 1e-4 * spread.max(initial=0) + 1e-6
            white = columns @ axes[:, varies] / np.sqrt(spread[varies])
            shown, axes = np.linalg.eigh(white.T @ across.T @ weights @ white)
            best = np.flatnonzero(shown > WEAKEST * shown.max(initial=1e-6))[-CONTRASTS:]
            if len(best):
                contrasts = white @ axes[:, best] * np.sqrt(self.rows)
                links.append((weights @ contrasts / shown[best], contrasts))
        return links

    def state_dict(self) -> dict[str, np.ndarray]:
        state = {"name": self.name, "moments": self.moments} | self.broken._asdict()
        return {name: np.array(value) for name, value in state.items()}

    @classmethod
    def from_state(cls, state: dict[str, np.ndarray]) -> Self:
        world = cls(int(state["name"]), 0)
        world.moments = np.array(state["moments"])
        world.broken = Link(np.array(state["weights"]), np.array(state["contrast"]))
        return world


def windows(rows: int) -> list[int]:
    return [window for window in WINDOWS if window <= rows]
