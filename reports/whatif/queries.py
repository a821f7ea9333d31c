"""The what-if queries. Their fields have JSON types, and are stored as job parameters.

Each `build_report` imports its module on first use, because most of them load numpy and the
solvers. The class docstrings are the help text of the command and of the API.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from corepair.placement.errors import InputError, format_unknown_name
from corepair.placement.model import Fleet, Tier
from corepair.placement.throughput import DEFAULT_UTILIZATION, DEFAULT_WORKLOAD, WORKLOADS
from corepair.placement.validation import MAX_PRICE, require_range
from corepair.reports.report import Report
from corepair.solver.analysis.restrictions import HostRestrictions

MAX_TIME_LIMIT = 3600
MAX_FAILURES = 100
MAX_MONTHS = 240

Entries = list[dict[str, Any]]
ProgressCallback = Callable[[str, float], None]
"""Receives a description of the current step, and the completed fraction of the work."""


@dataclass(frozen=True, slots=True)
class QueryContext:
    """The fleet that a query runs against."""

    fleet: Fleet
    source: str
    """The name of the fleet in the report's subtitle."""
    default_tier: Tier | None = None
    restrictions: HostRestrictions = field(default_factory=HostRestrictions)


@dataclass(frozen=True, kw_only=True)
class Query(ABC):
    time_limit: float = 10.0
    """Seconds that the solvers may search. It excludes parsing, validation and counting."""

    def __post_init__(self) -> None:
        require_range("the time limit", self.time_limit, 0.01, MAX_TIME_LIMIT)

    @abstractmethod
    def build_report(self, context: QueryContext, progress: ProgressCallback) -> Report:
        """Run the analysis and format its result. Does not modify `context`."""


@dataclass(frozen=True, kw_only=True)
class ThroughputQuery(Query):
    """The modelled throughput of each host, as configured and under each boundary."""

    workload: str = DEFAULT_WORKLOAD
    """compute, database, wakeful or vector."""
    utilization: float = DEFAULT_UTILIZATION
    """The default for VMs that specify none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("utilization", self.utilization, 0, 1)
        if self.workload not in WORKLOADS:
            message = format_unknown_name("workload", self.workload, WORKLOADS)
            raise InputError(f"{message} (there are: {', '.join(WORKLOADS)})")

    def build_report(self, context: QueryContext, progress: ProgressCallback) -> Report:
        from corepair.reports.whatif.throughput import run_throughput_query

        return run_throughput_query(self, context, progress)


@dataclass(frozen=True, kw_only=True)
class FitQuery(Query):
    """How many more of a VM, or of a mix, fit, and what runs out first."""

    vms: Entries
    """One set of VMs, in the fleet file's format. Only `vcpus` and `memory_mb` are required."""
    rebalance: bool = False
    """Also plan migrations, and count again after them."""

    def build_report(self, context: QueryContext, progress: ProgressCallback) -> Report:
        from corepair.reports.whatif.fit import run_fit_query

        return run_fit_query(self, context, progress)


@dataclass(frozen=True, kw_only=True)
class CompareQuery(ThroughputQuery):
    """The fleet unprotected, with SMT off, with a cookie per VM and with tenant pairing."""

    price_per_host: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.price_per_host is not None:
            require_range("the price per host", self.price_per_host, 0, MAX_PRICE)

    def build_report(self, context: QueryContext, progress: ProgressCallback) -> Report:
        from corepair.reports.whatif.compare import run_compare_query

        return run_compare_query(self, context, progress)


@dataclass(frozen=True, kw_only=True)
class FailureQuery(Query):
    """Whether the fleet survives the loss of any k hosts, or any k racks."""

    k: int = 1
    scope: Literal["host", "rack"] = "host"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(f"the number of {self.scope}s that fail", self.k, 1, MAX_FAILURES)

    def build_report(self, context: QueryContext, progress: ProgressCallback) -> Report:
        from corepair.reports.whatif.failure import run_failure_query

        return run_failure_query(self, context, progress)


@dataclass(frozen=True, kw_only=True)
class GrowQuery(Query):
    """When the fleet fills, and which host model is cheapest to buy."""

    percent: float = 0
    """The monthly growth of the VM count, compounded."""
    vms_per_month: int = 0
    months: int = 24
    models: Entries | None = None
    """Hosts in the fleet file's format, each with a `price`. Defaults to the most common host."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("the percent of growth", self.percent, 0, 1000)
        require_range("the VMs per month", self.vms_per_month, 0, 1_000_000)
        require_range("months", self.months, 1, MAX_MONTHS)
        if not (self.percent or self.vms_per_month):
            raise InputError("give the growth as a percent a month, or as VMs per month")

    def build_report(self, context: QueryContext, progress: ProgressCallback) -> Report:
        from corepair.reports.whatif.grow import run_grow_query

        return run_grow_query(self, context, progress)


@dataclass(frozen=True, kw_only=True)
class ModesQuery(Query):
    """Which hosts should run core scheduling, and which SMT off."""

    def build_report(self, context: QueryContext, progress: ProgressCallback) -> Report:
        from corepair.reports.whatif.modes import run_modes_query

        return run_modes_query(self, context, progress)


@dataclass(frozen=True, kw_only=True)
class AdviseQuery(ThroughputQuery):
    """Flavors with a free sibling, VMs that should be paired, and VMs that are too large."""

    sockets: int = 2
    """The CPU sockets per host."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("sockets", self.sockets, 1, 64)

    def build_report(self, context: QueryContext, progress: ProgressCallback) -> Report:
        from corepair.reports.whatif.advise import run_advise_query

        return run_advise_query(self, context, progress)


@dataclass(frozen=True, kw_only=True)
class ScenariosQuery(CompareQuery):
    """Sets of changes to the fleet, side by side."""

    scenarios: Entries
    """Each entry has a `name` and its `changes`."""

    def build_report(self, context: QueryContext, progress: ProgressCallback) -> Report:
        from corepair.reports.whatif.scenarios import run_scenarios_query

        return run_scenarios_query(self, context, progress)


QUERY_TYPES: Mapping[str, type[Query]] = {
    "fit": FitQuery,
    "compare": CompareQuery,
    "failure": FailureQuery,
    "grow": GrowQuery,
    "modes": ModesQuery,
    "advise": AdviseQuery,
    "throughput": ThroughputQuery,
    "scenarios": ScenariosQuery,
}
"""The keys are subcommand names and URL path segments, and are stored in job parameters."""
