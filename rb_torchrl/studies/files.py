"""Tables on disk: written whole or not at all, and with text that stays text."""

import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from rb_torchrl.atomic import replacing

# A spreadsheet would run a cell that starts like this, unless it is a plain number.
FORMULA = r"(?='*(?:[=@\t\r]|[+-](?![\d.]+(?:e[+-]?\d+)?$)))"


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table`, with an apostrophe before any text that looks like a formula."""
    table = _rewrite_text(table, f"^{FORMULA}", "'")
    with replacing(path) as scratch:
        table.to_csv(scratch, index=False, lineterminator="\n")


def read_csv(path: Path, numeric: Collection[str] = ()) -> pd.DataFrame:
    """Undo `write_csv`. Columns are text, even "NA" and "50", unless named in `numeric`."""
    try:
        table = pd.read_csv(
            path,
            dtype=defaultdict(lambda: "str", dict.fromkeys(numeric, "float64")),
            keep_default_na=False,
            na_values={name: ["", "nan"] for name in numeric},
        )
    except ValueError as error:
        raise ValueError(f"{path} is not a comma-separated UTF-8 table: {error}") from None
    return _rewrite_text(table, f"^'{FORMULA}", "")


def _rewrite_text(table: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    table = table.rename(columns=lambda name: re.sub(pattern, replacement, name))
    for name in table.select_dtypes(exclude=["number", "bool"]):
        texts = [value for value in table[name].unique() if isinstance(value, str)]
        changes = {t: re.sub(pattern, replacement, t) for t in texts if re.match(pattern, t)}
        if changes:
            table[name] = table[name].replace(changes)
    return table


def markdown(table: pd.DataFrame) -> str:
    """`table` as a Markdown table in which no cell can become markup."""
    rows = [list(table.columns), *table.to_numpy().tolist()]
    lines = ["| " + " | ".join(map(_plain, row)) + " |" for row in rows]
    lines.insert(1, "|" + "---|" * table.shape[1])
    return "\n".join(lines) + "\n"


def _plain(cell: object) -> str:
    # Brackets alone, and an underscore inside a word, are no markup.
    markup = r"[\\`*|<>&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", " ".join(str(cell).split()))
