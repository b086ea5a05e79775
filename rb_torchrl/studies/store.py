"""Finished runs, kept in SQLite so that a kill or a full disk loses none of them."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Outcome:
    """What one run did. A run that was stopped has fewer episodes than it was asked for."""

    key: str
    steps: np.ndarray
    returns: np.ndarray
    diverged: bool


# Here, so that the process which relays it to the store need not import torch.
@dataclass(frozen=True)
class News:
    """The episodes that each run has behind it, and the runs that have ended since last time."""

    episodes: dict[str, int]
    outcomes: list[Outcome]


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._transaction() as database:
            database.execute(
                "CREATE TABLE IF NOT EXISTS runs "
                "(key TEXT PRIMARY KEY, steps BLOB, returns BLOB, diverged INTEGER)"
            )

    def add(self, outcomes: Iterable[Outcome]) -> None:
        rows = [
            (o.key, o.steps.astype("<i4").tobytes(), o.returns.astype("<f8").tobytes(), o.diverged)
            for o in outcomes
        ]
        with self._transaction() as database:
            database.executemany("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?)", rows)

    def outcomes(self) -> dict[str, Outcome]:
        with self._transaction() as database:
            rows = database.execute("SELECT * FROM runs").fetchall()
        return {
            key: Outcome(key, np.frombuffer(steps, "<i4"), np.frombuffer(returns, "<f8"), bool(bad))
            for key, steps, returns, bad in rows
        }

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise OSError(f"{self.path}: {error}") from None
