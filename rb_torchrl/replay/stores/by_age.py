"""Decays in a flat store that follow from the rows' ages, for the rivals that weigh by age alone.

Rather than fade all older rows at each write, each new row gets a lower decay than the last.
"""

import numpy as np

from rb_torchrl.jit import inlined, kernel
from rb_torchrl.replay.native.spans import F8, I8, span, span_of
from rb_torchrl.replay.partitions import join_slot, split_slot
from rb_torchrl.replay.stores.base import NEVER, TALLY
from rb_torchrl.replay.stores.flat import (
    HEAD,
    HEADS,
    ROW,
    ROWS,
    SUMS,
    TALLIES,
    add_up,
    weight_of,
)


@inlined
def _set_decay(own: np.ndarray, at: int, decay: float) -> None:
    row = span_of(own, ROWS, ROW)[at]
    if row.decay != decay:
        row.decay = decay
        span_of(own, SUMS, F8)[at] = weight_of(row, span_of(own, HEADS, HEAD)[0])


@kernel
def weigh_by_age(
    places: np.ndarray,
    serials: np.ndarray,
    slots: np.ndarray,
    windows: np.ndarray,
    growths: np.ndarray,
) -> bool:
    """Weigh some rows, and drop those that were written a window before them.

    Returns whether each of those was where a round-robin writer puts it.
    """
    in_turn, count = True, 0
    rows, dropped = np.empty(len(slots), np.int64), np.empty(len(slots), np.int64)
    for i in range(len(slots)):
        at, partition = split_slot(slots[i], len(places))
        own, serial, window = places[partition], serials[slots[i]], np.rint(windows[partition])
        tally, limited = span_of(own, TALLIES, TALLY)[0], window < len(span_of(own, ROWS, ROW))
        outside = limited and tally.writes - serial >= window
        _set_decay(own, at, NEVER if outside else -growths[partition] * serial)
        rows[count] = dropped[count] = at
        if limited and serial > window:
            dropped[count] = (at - int(window)) % tally.filled
            if serials[join_slot(dropped[count], partition, len(places))] == serial - window:
                _set_decay(own, dropped[count], NEVER)
            else:
                in_turn = False
        count += 1
        if i + 1 == len(slots) or split_slot(slots[i + 1], len(places))[1] != partition:
            add_up(own, span(rows.ctypes.data, 0, I8), count)
            add_up(own, span(dropped.ctypes.data, 0, I8), count * limited)
            count = 0
    return in_turn
