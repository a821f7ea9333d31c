"""Plans cookie assignments so that cookies and trust domains coincide. No I/O.

A thread only moves to a new cookie, or to one that no thread outside its domain has. So no step,
even a failed one, lets it share a core with more trust domains than before.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from corepair.agents.node.cookies import UNTAGGED, CookieAssignment


class TrustDomain(NamedTuple):
    name: str
    part: str = ""
    """For a split VM: a vCPU, a virtual core, or the emulator."""
    needs_single_cookie: bool = True
    """If false, its threads may hold several cookies, provided that nothing else holds them."""


class Thread(NamedTuple):
    id: int
    domain: TrustDomain
    cookie: int


def find_unsafe_cookies(
    domain_cookies: Iterable[tuple[TrustDomain, int]], host_cookies: Iterable[int]
) -> set[int]:
    """The cookies that do not isolate: untagged, `host_cookies`, and those shared by domains."""
    first_domains: dict[int, TrustDomain] = {}
    shared = {
        cookie
        for domain, cookie in domain_cookies
        if first_domains.setdefault(cookie, domain) != domain
    }
    return {UNTAGGED, *host_cookies, *shared}


def plan_assignments(
    threads: Iterable[Thread],
    host_cookies: set[int],
    *,
    keep_majority: bool,
    movable: Container[int] | None = None,
) -> list[CookieAssignment]:
    """The next assignments. Empty when the `movable` threads (default: all) have converged.

    With `keep_majority`, the domain with the most threads on a shared cookie keeps it while the
    others move, so that one VM leaving its tenant's domain retags only that VM.
    """
    members: dict[TrustDomain, list[Thread]] = defaultdict(list)
    thread_counts: dict[int, Counter[TrustDomain]] = defaultdict(Counter)
    for thread in threads:
        members[thread.domain].append(thread)
        thread_counts[thread.cookie][thread.domain] += 1
    unusable = {UNTAGGED, *host_cookies}
    exclusive_cookies = {
        cookie for cookie, domains in thread_counts.items() if len(domains) == 1
    } - unusable
    shared_cookies = thread_counts.keys() - exclusive_cookies - unusable
    majority_domains = (
        {thread_counts[cookie].most_common(1)[0][0] for cookie in shared_cookies}
        if keep_majority
        else set()
    )

    assignments = []
    for domain, group in members.items():
        source = _select_source_thread(
            [thread for thread in group if thread.cookie in exclusive_cookies],
            thread_counts,
            movable,
        )
        retained_cookies = (
            exclusive_cookies
            if source is None or not domain.needs_single_cookie
            else {source.cookie}
        )
        moving = [
            thread.id
            for thread in group
            if thread.cookie not in retained_cookies and (movable is None or thread.id in movable)
        ]
        if moving and domain not in majority_domains:
            assignments.append(
                CookieAssignment(moving, source.id, source.cookie)
                if source
                else CookieAssignment(moving)
            )
    return assignments


def _select_source_thread(
    candidates: list[Thread],
    thread_counts: Mapping[int, Counter[TrustDomain]],
    movable: Container[int] | None,
) -> Thread | None:
    """The candidate whose cookie requires the fewest threads to be retagged."""
    fixed = [thread for thread in candidates if movable is not None and thread.id not in movable]
    return max(
        fixed or candidates,
        key=lambda thread: thread_counts[thread.cookie][thread.domain],
        default=None,
    )
