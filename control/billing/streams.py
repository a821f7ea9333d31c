"""The stored state of each agent run: its accepted batches and its clock offset."""

import msgspec

SKEW_TOLERANCE_MS = 2_000
"""A smaller difference between two clocks may be request latency."""
MAX_GAPS = 1_000


class Stream(msgspec.Struct):
    offset_ms: int = 0
    """Added to the stream's times. It changes rarely, so that consecutive samples stay adjacent."""
    last_skew_ms: int | None = None
    heard_at: int = 0
    taken: list[tuple[int, int]] = []
    """Ranges of sequence numbers, in order, with both ends included."""

    def accept_sequence(self, sequence: int) -> bool:
        """Record `sequence`. Return False if it is a duplicate."""
        if any(low <= sequence <= high for low, high in self.taken):
            return False
        ranges: list[tuple[int, int]] = []
        for low, high in sorted([*self.taken, (sequence, sequence)]):
            if ranges and ranges[-1][1] + 1 == low:
                low = ranges.pop()[0]
            ranges.append((low, high))
        if len(ranges) > MAX_GAPS:
            ranges[:2] = [(ranges[0][0], ranges[1][1])]
        self.taken = ranges
        return True

    def update_clock_offset(self, sent_at: int, now: int) -> None:
        """Latency is indistinguishable from skew, so a change needs two consistent requests."""
        skew = now - sent_at
        confirmed = self.last_skew_ms is None or abs(skew - self.last_skew_ms) <= SKEW_TOLERANCE_MS
        if confirmed and abs(skew - self.offset_ms) > SKEW_TOLERANCE_MS:
            self.offset_ms = skew
        self.last_skew_ms, self.heard_at = skew, now
