"""Tables on disk: written whole or not at all, and with text that stays text."""

import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from rb_torchrl.atomic import replacing

# A spreadsheet would run a cell that starts like this, unless it is a plain number.
FORMULA = r"(?='*(?:[=@\t\r]|[+-](?![\d.]+(?:e[+-]?\d+)?$)))"
# Spreadsheets save with any of these. With the last two, a comma may be the decimal mark.
SEPARATORS = ",;\t"
DECIMAL_COMMA = r"^(-?\d+),(\d+(?:[eE][+-]?\d+)?)$"
THOUSANDS = r"-?[1-9]\d{0,2}[.,]\d{3}"
MOST_TITLE_LINES = 20


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table`, with an apostrophe before any text that looks like a formula."""
    table = _rewrite_text(table, f"^{FORMULA}", "'")
    try:
        with replacing(path) as scratch:
            table.to_csv(scratch, index=False, lineterminator="\n")
    except PermissionError as error:  # Windows cannot replace a file that is open.
        raise PermissionError(f"{error}; if it is open, close it and repeat the command") from None


def read_csv(path: Path, numeric: Collection[str] = ()) -> pd.DataFrame:
    """Undo `write_csv`. Columns are text, even "NA" and "50", unless named in `numeric`."""
    table = as_numbers(read_cells(path, numeric), numeric, path).reset_index(drop=True)
    return table.astype({name: "str" for name in table if name not in numeric})


def read_cells(path: Path, numeric: Collection[str]) -> pd.DataFrame:
    """The rows that are not empty, by line number. A `numeric` column may still hold text.

    Text becomes categories, which are several times faster to work with.
    """
    try:
        skipped, separator = _header(path, numeric)
        options = {"sep": separator, "skiprows": skipped, "index_col": False}
        names = {
            name: name.strip().lower() if name.strip().lower() in numeric else name.strip()
            for name in pd.read_csv(path, nrows=0, **options)
        }
        parsed = [name for name in names if names[name] in numeric and separator == ","]
        table = pd.read_csv(
            path,
            dtype={name: object for name in names if name not in parsed},
            keep_default_na=False,
            na_values={name: ["", "nan"] for name in parsed},
            skip_blank_lines=False,
            low_memory=False,
            **options,
        ).rename(columns=names)
    except ValueError as error:
        raise ValueError(f"{path} is not a CSV file in UTF-8: {error}") from None
    if missing := [name for name in numeric if list(table).count(name) != 1]:
        raise ValueError(f"{path} must have one column {missing[0]}, got {list(table)}")
    # Not in `read_csv`, which would make numbers and truth values of the categories.
    table = table.astype({names[name]: "category" for name in names if name not in parsed})
    table.index += skipped + 2
    table = _rewrite_text(_rewrite_text(table, r"^ +| +$", ""), f"^'{FORMULA}", "")
    if separator != ",":
        _refuse_thousands(table[list(numeric)], path)
        table = _rewrite_text(table, DECIMAL_COMMA, r"\1.\2")
    empty = np.ones(len(table), bool)
    for _, cells in table.items():
        if empty.any():
            empty[empty] = (cells[empty].isna() | (cells[empty] == "")).to_numpy()
    return table[~empty] if empty.any() else table


def as_numbers(table: pd.DataFrame, names: Collection[str], path: Path) -> pd.DataFrame:
    """`read_cells`' table with those columns as floats. An empty cell is NaN."""
    for name in (name for name in names if table[name].dtype.kind not in "if"):
        cells = table[name].astype(object)
        numbers = pd.to_numeric(cells, errors="coerce")
        wrong = numbers.isna() & cells.notna() & ~cells.isin(["", "nan"])
        refuse_cells(cells, wrong, path, "give a plain number, such as 1234.5")
        table = table.assign(**{name: numbers})
    return table.astype(dict.fromkeys(names, float))


def refuse_cells(cells: pd.Series, wrong: pd.Series, path: Path, remedy: str) -> None:
    if wrong.any():
        line = wrong.idxmax()
        value = cells[line]
        shown = "empty" if pd.isna(value) else repr(value) if isinstance(value, str) else value
        raise ValueError(f"{path}, line {line}: {cells.name} is {shown}; {remedy}")


def _header(path: Path, names: Collection[str]) -> tuple[int, str]:
    """How many lines come before the header, and its separator."""
    with path.open(encoding="utf-8-sig") as file:
        lines = [line.lower() for line in islice(file, MOST_TITLE_LINES)]
    for number, line in enumerate(lines):
        if re.search(r"\w", line) and all(name in line for name in names):
            return number, max(SEPARATORS, key=line.count)
    return 0, ","


def _refuse_thousands(table: pd.DataFrame, path: Path) -> None:
    """Where the decimal mark is not known, 1.000 and 1,000 may each be one or a thousand."""
    for _, cells in table.items():
        texts = cells.drop_duplicates().astype(str)
        marked = texts[texts.str.contains(r"\d[.,]\d")]
        if (unclear := marked.str.fullmatch(THOUSANDS)).all():
            remedy = "that may be thousands or decimals, so save with commas between the columns"
            refuse_cells(marked, unclear, path, remedy)


def _rewrite_text(table: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    table = table.rename(columns=lambda name: re.sub(pattern, replacement, name))
    for name in table.select_dtypes(exclude=["number", "bool"]):
        texts = [value for value in table[name].unique() if isinstance(value, str)]
        changes = {t: re.sub(pattern, replacement, t) for t in texts if re.search(pattern, t)}
        if changes:
            table[name] = table[name].map(lambda cell, new=changes: new.get(cell, cell))
    return table


def markdown(table: pd.DataFrame) -> str:
    """`table` as a Markdown table in which no cell can become markup."""
    rows = [list(table.columns), *table.to_numpy().tolist()]
    lines = ["| " + " | ".join(map(plain, row)) + " |" for row in rows]
    lines.insert(1, "|" + "---|" * table.shape[1])
    return "\n".join(lines) + "\n"


def plain(cell: object) -> str:
    # Brackets alone, and an underscore inside a word, are no markup.
    markup = r"[\\`*|<>&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", " ".join(str(cell).split()))
