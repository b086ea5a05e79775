"""When new rows are next compared with old ones."""

from dataclasses import dataclass

from rb_torchrl.replay.change.continuous.samples import FEWEST, WINDOW

# The most transitions between two audits. This bounds their cost in a steady world.
LONGEST_WAIT = 65_536


@dataclass
class Schedule:
    """The present world's timetable. Times are ages: counts of the transitions seen in it.

    A suspicion of the screen's is *examined* at once, for a clear change. If there is none, it is
    *rechecked* for a slight one when more rows have come. *Audits* need no suspicion.
    """

    since: int = 0  # The world's first serial.
    age: int = 0
    refit_at: int = 2 * FEWEST
    audit_at: int = 4 * FEWEST
    audited: int = 0  # When an audit last compared rows; 0 if the next is to be a wide one.
    suspect: int = 0  # The serial at which a change may have begun, if one is suspected.
    examine_at: int = 0
    doubted: int = 0  # The earliest suspect that waits for its recheck, if any does,
    last_doubted: int = 0  # and the latest.
    recheck_at: int = 0

    def plan_refit(self) -> None:
        self.refit_at = self.age + min(self.age // 2, LONGEST_WAIT // 4)

    def plan_audit(self) -> None:
        """Audits come further and further apart while nothing happens."""
        self.audit_at = self.age + min(self.age, max(WINDOW, self.age // 8), LONGEST_WAIT)

    def plan_wide_audit(self) -> None:
        """A drift, or a change in a small region, shows only once many more rows have come."""
        if self.audited and self.age > 4 * WINDOW:
            self.audit_at, self.audited = self.age + 2 * WINDOW, 0

    def raise_suspicion(self, suspect: int, wait: int, count: int) -> None:
        """The `count` transitions from serial `suspect` on may be of another world."""
        self.examine_at = min(self.age + wait, self.examine_at) if self.suspect else self.age + wait
        self.suspect = suspect
        self.plan_recheck(suspect, count)

    def plan_recheck(self, suspect: int, count: int) -> None:
        if not self.doubted:
            self.doubted, self.recheck_at = suspect, self.age + WINDOW - count
        self.last_doubted = suspect

    def end_examination(self) -> None:
        self.suspect, self.refit_at = 0, self.age  # The screen was probably misled by new states.

    def end_recheck(self) -> None:
        self.doubted = self.last_doubted if self.last_doubted > self.doubted else 0
        self.recheck_at = self.age + WINDOW
