"""Which version of its outcomes each changed group gave, at each time."""

import numpy as np

# How many changes of single groups are remembered.
REMEMBERED = 8192
# Changes that are found within this many rows of each other probably have one cause. When one is
# undone, so are up to COMPANIONS others.
TOGETHER, COMPANIONS = 2048, 64
# From serial `start` on, group `key` gave outcomes of this version. It began with version 0.
SPAN = np.dtype([("key", "i8"), ("start", "i8"), ("version", "i8")])


class Versions:
    def __init__(self, spans: np.ndarray | None = None) -> None:
        self.spans = np.zeros(0, SPAN) if spans is None else spans

    def of(self, key: int, serial: float = np.inf) -> int:
        own = self.spans[self.spans["key"] == key]
        return int(np.append(0, own["version"][own["start"] <= serial])[-1])

    def begin(self, key: int, start: int, version: int) -> None:
        kept = self.spans[(self.spans["key"] != key) | (self.spans["start"] < start)]
        self.spans = np.append(kept, np.array((key, start, version), SPAN))[-REMEMBERED:]

    def companions(self, key: int) -> list[tuple[int, int]]:
        """The groups whose latest change came near this one's, and their versions before it."""
        keys, starts = self.spans["key"][::-1], self.spans["start"][::-1]
        if key not in keys:
            return []
        latest = np.unique(keys, return_index=True)[1]
        apart = abs(starts[latest] - starts[keys == key][0])
        nearest = latest[apart.argsort()][: min(np.count_nonzero(apart <= TOGETHER), COMPANIONS)]
        return [(int(keys[i]), self.of(keys[i], starts[i] - 1)) for i in nearest if keys[i] != key]

    def merge(self, key: int, version: int) -> int:
        """Make one version of this and the group's present one, and give its number."""
        version, other = sorted((version, self.of(key)))
        versions = self.spans["version"]
        versions[(self.spans["key"] == key) & (versions == other)] = version
        return version

    def verdicts(
        self, keys: np.ndarray, serials: np.ndarray, most_groups: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each row, whether its group has ever changed, and whether the row is out of date.

        It is if its group has another version now, or if `most_groups` of the groups have.
        """
        spans = np.sort(self.spans, order=["key", "start"])
        names, starts, versions = spans["key"], spans["start"], spans["version"]
        firsts, latest = names.searchsorted(names), versions[names.searchsorted(names, "right") - 1]
        previous = np.where(firsts == np.arange(len(spans)), 0, np.roll(versions, 1))

        # Going back in time, each span's start adds its group to those that differ, or removes it.
        order = starts.argsort()
        steps = ((previous != latest).astype(int) - (versions != latest))[order]
        differing = np.append(steps[::-1].cumsum()[::-1], 0)
        stale = differing[starts[order].searchsorted(serials, "right")] >= most_groups

        first = names.searchsorted(keys)
        changed = np.append(names, 0)[first] == keys
        # Spans are in order of group and then start, so one number can stand for both.
        first, stride = first[changed], max(starts.max(initial=0), serials.max(initial=0)) + 1
        own = (firsts * stride + starts).searchsorted(
            first * stride + serials[changed], "right"
        ) - 1
        stale[changed] |= np.where(own < first, 0, versions[own]) != latest[first]
        return changed, stale
