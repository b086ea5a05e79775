"""Finished runs, kept in SQLite so that a kill or a full disk loses none of them."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Outcome:
    """What one run did. A run that was stopped has fewer episodes than it was asked for."""

    key: str
    steps: np.ndarray
    returns: np.ndarray
    diverged: bool
    #: Its sampler's statistics by tag, with the "episode" after which they were taken.
    replay: list[dict[str, float]] = field(default_factory=list)
    scored_by: str = ""  #: its task's metric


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
            database.execute("CREATE TABLE IF NOT EXISTS replay (key TEXT PRIMARY KEY, json TEXT)")
            database.execute("CREATE TABLE IF NOT EXISTS scoring (key TEXT PRIMARY KEY, name TEXT)")

    def add(self, outcomes: Sequence[Outcome]) -> None:
        rows = [
            (o.key, o.steps.astype("<i4").tobytes(), o.returns.astype("<f8").tobytes(), o.diverged)
            for o in outcomes
        ]
        with self._transaction() as database:
            database.executemany("INSERT OR IGNORE INTO runs VALUES (?, ?, ?, ?)", rows)
            replay = [(outcome.key, json.dumps(outcome.replay)) for outcome in outcomes]
            database.executemany("INSERT OR IGNORE INTO replay VALUES (?, ?)", replay)
            scoring = [(outcome.key, outcome.scored_by) for outcome in outcomes]
            database.executemany("INSERT OR IGNORE INTO scoring VALUES (?, ?)", scoring)

    def outcomes(self) -> dict[str, Outcome]:
        with self._transaction() as database:
            rows = database.execute(
                "SELECT * FROM runs LEFT JOIN replay USING (key) LEFT JOIN scoring USING (key)"
            ).fetchall()
        return {
            key: Outcome(
                key,
                np.frombuffer(steps, "<i4"),
                np.frombuffer(returns, "<f8"),
                bool(diverged),
                json.loads(replay or "[]"),
                scored_by or "",
            )
            for key, steps, returns, diverged, replay, scored_by in rows
        }

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise OSError(f"{self.path}: {error}") from None
