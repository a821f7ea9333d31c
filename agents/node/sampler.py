"""Splits each VM's run time into samples: spans of one isolation state, with vCPU counters."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from corepair.agents.node.enforcer import Verdict
from corepair.agents.node.guest import Guest
from corepair.agents.protocol import Isolation, Sample
from corepair.placement.model import Boundary

MAX_GAP_S = 15
"""If two passes are further apart than this, the time between them was not observed."""

_FORCED_IDLE_MS = re.compile(r"^core_forceidle_sum\s*:\s*(\d+)\.(\d{6})$", re.MULTILINE)


class Counters(NamedTuple):
    cpu_ns: int | None
    wait_ns: int | None
    forced_idle_ns: int | None


class _SpanState(NamedTuple):
    vm: str
    isolation: Isolation
    boundary: Boundary | None
    paired: bool


@dataclass(slots=True)
class _Span:
    state: _SpanState
    start: float
    counters: Mapping[int, Counters]
    schedstats: bool
    """Whether schedstats was enabled at every pass of the span."""


def read_counters(guest: Guest, schedstats: bool) -> dict[int, Counters]:
    """The counters of each vCPU thread that still exists."""
    counters = {}
    for thread in guest.status.vcpu_threads.values():
        fields = guest.emulator.read_thread_file(thread, "schedstat").split()
        if not fields:
            continue
        # The third field is the timeslice count. It is 0 if the kernel does not collect statistics.
        is_collected = fields[2] != "0"
        forced_idle = (
            _FORCED_IDLE_MS.search(guest.emulator.read_thread_file(thread, "sched"))
            if schedstats
            else None
        )
        counters[thread] = Counters(
            int(fields[0]) if is_collected else None,
            int(fields[1]) if is_collected else None,
            int(forced_idle[1] + forced_idle[2]) if forced_idle else None,
        )
    return counters


def compute_counter_deltas(
    before: Mapping[int, Counters], after: Mapping[int, Counters]
) -> Counters:
    """A thread that is new, or whose counter decreased, counts from zero."""

    def sum_deltas(index: int) -> int | None:
        amount = 0
        for thread, counters in after.items():
            new, old = counters[index], before[thread][index] if thread in before else 0
            if new is None or old is None:
                return None
            amount += new - old if new >= old else new
        return amount if before and after else None

    return Counters(sum_deltas(0), sum_deltas(1), sum_deltas(2))


class Sampler:
    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._spans: dict[Guest, _Span] = {}
        self._previous_pass_at = 0.0
        self._schedstats = False

    def record_pass(self, verdicts: Mapping[Guest, Verdict], now: float, schedstats: bool) -> None:
        """Call after each pass.

        A violation starts at the previous pass, the last one without it.
        """
        previous, self._previous_pass_at, self._schedstats = self._previous_pass_at, now, schedstats
        for guest in list(self._spans):
            if guest not in verdicts or now - previous > MAX_GAP_S:
                self._close_span(guest, previous, {})
        for guest, verdict in verdicts.items():
            policy = guest.policy
            boundary, paired = (policy.boundary, policy.paired) if policy else (None, False)
            state = _SpanState(guest.name, verdict.isolation, boundary, paired)
            span = self._spans.get(guest)
            if span is not None:
                span.schedstats &= schedstats
                if span.state == state and not verdict.drifted:
                    continue
                violated = state._replace(isolation="violated")
                if span.state._replace(isolation="violated") == violated != span.state and (
                    verdict.drifted or state == violated
                ):
                    self._begin_span(guest, violated, previous)
                    if not verdict.drifted:
                        continue
            self._begin_span(guest, state, now)

    def split_spans(self) -> None:
        """End every span at the last pass, and begin the next."""
        for guest, span in list(self._spans.items()):
            self._begin_span(guest, span.state, self._previous_pass_at)

    def pop_samples(self) -> list[Sample]:
        samples, self._samples = self._samples, []
        return samples

    def _begin_span(self, guest: Guest, state: _SpanState, start: float) -> None:
        span = self._spans.get(guest)
        if span is not None and span.start >= start:
            span.state = state
            return
        counters = read_counters(guest, self._schedstats)
        if span is not None:
            self._close_span(guest, start, counters)
        self._spans[guest] = _Span(state, start, counters, self._schedstats)

    def _close_span(self, guest: Guest, end: float, counters: Mapping[int, Counters]) -> None:
        span = self._spans.pop(guest)
        cpu_ns, wait_ns, forced_idle_ns = compute_counter_deltas(span.counters, counters)
        vm, isolation, boundary, paired = span.state
        if end > span.start:
            forced_idle_ns = forced_idle_ns if span.schedstats else None
            self._samples.append(
                Sample(
                    vm,
                    span.start,
                    end,
                    isolation,
                    boundary,
                    paired,
                    cpu_ns,
                    wait_ns,
                    forced_idle_ns,
                )
            )
