"""Brings states in released formats up to the present one."""

from typing import Any

import torch

FORMAT = 2


def check_format(state: Any, owner: str) -> int:
    found = state.get("format") if isinstance(state, dict) else None
    if found not in range(1, FORMAT + 1):
        raise ValueError(
            f"this is not a state of {owner} in a format from 1 to {FORMAT}: its format is "
            f"{found!r}. A higher number needs a newer rb_torchrl"
        )
    return state["format"]


def sampler_from_1(state: dict[str, Any], sampler: Any) -> dict[str, Any]:
    """Rows, priorities, counts, decays and settings carry over. Detectors will be rebuilt.

    What format 1 did not save, such as the sampler's class, is taken from `sampler`.
    """
    writes, parts = state["arrays"]["writes"], state["partitions"]
    arrays = {name: torch.zeros(own.shape) for name, own in sampler.saved_arrays().items()}
    arrays |= state["arrays"] | {
        "watcher_judged": writes,
        # The third number of the old detector's totals is its count of alarms.
        "watcher_changes": torch.stack([part["watch_totals"][2] for part in parts]),
    }
    snapshots = []
    for part, count in zip(parts, writes, strict=True):
        ages = (count - part["written"].long()) % 2**32  # It kept the low 32 bits of a serial.
        kept = {n: part[n] for n in part if n != "written" and not n.startswith("watch_")}
        snapshots.append(kept | {"serial": count - ages})
    return state | {
        "format": 2,
        "migrated": True,
        "build": sampler.build_arguments() | state["build"],
        "settings": {name: sampler.setting(name) for name in sampler.SETTINGS} | state["settings"],
        "arrays": arrays,
        "partitions": snapshots,
        "detectors": [None] * len(parts),
        "has_groups": True,
    }
