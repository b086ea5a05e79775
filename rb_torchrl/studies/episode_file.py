"""Reads one `episodes.csv`, which may have been through a spreadsheet, and checks its rows."""

from pathlib import Path

import pandas as pd

from rb_torchrl.studies.files import as_numbers, read_cells, refuse_cells

MEASURED = ("run", "episode", "steps", "return")
TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def read_episodes(path: Path, notes: list[str]) -> pd.DataFrame:
    """The episodes in order, with labels as categories. `notes` gains what is left out."""
    table = read_cells(path, MEASURED)
    table.columns = [
        name.lower() if name.lower() in ("seed", "diverged") else name for name in table
    ]
    for line in (footer := _footer(table)):
        notes.append(f"line {line} of {path} is left out: it is no episode")
    table = as_numbers(table.drop(footer) if footer else table, MEASURED, path)
    for name in ("run", "episode"):
        refuse_cells(table[name], table[name] % 1 != 0, path, "give a whole number")
    refuse_cells(table["steps"], table["steps"] % 1 > 0, path, "give a whole number")
    if ((step := table["run"].diff()) < 0).any() or (table["episode"].diff()[step == 0] < 0).any():
        table = table.sort_values(["run", "episode"], kind="stable")
    same_run = table["run"].diff() == 0
    expected = (table["episode"].shift() + 1).where(same_run, table["episode"].min())
    in_turn = "each run must have its episodes once each and with no gap"
    refuse_cells(table["episode"], table["episode"] != expected, path, in_turn)

    for name in table.columns.difference(MEASURED):
        changes = same_run & (table[name] != table[name].shift())
        # Row numbers have no name, and comments are added on the right.
        added = table.columns.get_loc(name) > table.columns.get_loc("return")
        if name.startswith("Unnamed: ") or (added and changes.any() and name != "diverged"):
            notes.append(f"the column {name!r} of {path} is left out: it does not label runs")
            del table[name]
        else:
            refuse_cells(table[name], changes, path, "it must be the same throughout a run")
    if "diverged" in table:
        words = {text: TRUTH.get(text.lower()) for text in table["diverged"].unique()}
        flags = table["diverged"].map(words)
        refuse_cells(table["diverged"], flags.isna(), path, "give True or False")
        table["diverged"] = flags.astype(bool)
    if "seed" in table:
        codes, texts = table["seed"].factorize()
        seeds = pd.to_numeric(texts.astype(object), errors="coerce").astype("Int64")
        table["seed"] = seeds.array.take(codes)
    return table


def _footer(table: pd.DataFrame) -> list[int]:
    """The last lines, if they have no run or episode, or hold the totals of those above."""
    lines = []
    while len(table) > 1:
        cells = table.tail(2)[list(MEASURED[:3])].to_numpy(object).ravel()
        run_before, episode_before, _, run, episode, steps = pd.to_numeric(cells, errors="coerce")
        if pd.notna(run) and pd.notna(episode):
            if episode == 1 or (run, episode) == (run_before, episode_before + 1):
                break
            above = pd.to_numeric(table["steps"].iloc[:-1].astype(object), errors="coerce")
            if steps != above.sum():
                break
        lines.append(table.index[-1])
        table = table.iloc[:-1]
    return lines
