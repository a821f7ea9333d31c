"""The report of when a growing fleet fills, and which hosts to buy."""

from corepair.formats.planning import read_models
from corepair.placement.formatting import format_count
from corepair.reports.report import (
    BarChart,
    Cell,
    Column,
    Figures,
    LineChart,
    Note,
    Part,
    Report,
    Series,
    Table,
)
from corepair.reports.whatif.queries import GrowQuery, ProgressCallback, QueryContext
from corepair.reports.whatif.shared_parts import build_pending_notes, format_context_subtitle
from corepair.solver.analysis.growth import (
    GrowthForecast,
    HostModel,
    find_most_common_model,
    forecast_growth,
)
from corepair.solver.analysis.pending_vms import place_pending_vms


def run_grow_query(query: GrowQuery, context: QueryContext, progress: ProgressCallback) -> Report:
    if query.models is None:
        models = [find_most_common_model(context.fleet)]
    else:
        models = [HostModel(host, price) for host, price in read_models(query.models)]
    time_limit = query.time_limit / (len(models) + 1)
    fleet = context.restrictions.drop_unenforced_isolation(context.fleet)
    pending = place_pending_vms(fleet, time_limit)
    progress("adding VMs", 0)
    forecast = forecast_growth(
        pending.fleet, query.months, query.percent, query.vms_per_month, models, time_limit
    )
    parts: list[Part] = [_build_figures(forecast, query.months), *build_pending_notes(pending)]
    if (vm := forecast.rejected_vm) is not None:
        size = f"{format_count(vm.vcpus, 'vCPU')} and {vm.memory_mb:,} MB"
        parts.append(Note(f"The first VM refused has {size}: {forecast.rejection}."))
    parts += _build_detail_parts(forecast, query.months)
    cheapest = forecast.cheapest_purchase
    data = {
        "full_in_month": forecast.full_in_month,
        "n_plus_one_lost_in_month": forecast.n_plus_one_lost_in_month,
        "n_plus_one_unknown_from_month": forecast.n_plus_one_unknown_from_month,
        "vcpus_when_full": forecast.vcpus_when_full,
        "limits": dict(forecast.rejection.causes) if forecast.rejection else {},
        "cheapest": cheapest and cheapest.model.host.name,
        "models": {
            purchase.model.host.name: {
                "hosts": purchase.host_count,
                "smt_off": purchase.smt_off_count,
                "cost": purchase.cost,
                "left_over": purchase.unplaced_count,
            }
            for purchase in forecast.purchases
        },
        "months": [{"vms": demand.vm_count, "vcpus": demand.vcpus} for demand in forecast.demand],
        "unplaced": pending.unplaced,
    }
    rates = [f"{query.percent:g}%"] * bool(query.percent)
    rates += [format_count(query.vms_per_month, "VM")] * bool(query.vms_per_month)
    title = f"Growing by {' and '.join(rates)} a month"
    return Report(title, parts, data, format_context_subtitle(context))


def _build_figures(forecast: GrowthForecast, month_count: int) -> Figures:
    def format_month(month: int | None) -> str:
        if month is None:
            return f"after month {month_count}"
        return f"month {month}" if month else "now"

    figures: list[tuple[Column, Cell]] = [
        (Column("Full"), format_month(forecast.full_in_month)),
        (Column("No longer N+1"), format_month(forecast.n_plus_one_lost_in_month)),
        (Column("vCPUs when full"), forecast.vcpus_when_full),
    ]
    if (unknown_from := forecast.n_plus_one_unknown_from_month) is not None:
        figures.append((Column("N+1 unknown from"), format_month(unknown_from)))
    if (cheapest := forecast.cheapest_purchase) is not None:
        order = f"{cheapest.host_count:,} of {cheapest.model.host.name}"
        figures.append((Column("Cheapest to buy"), order))
    return Figures(figures)


def _build_detail_parts(forecast: GrowthForecast, month_count: int) -> list[Part]:
    costs = {
        purchase.model.host.name: purchase.cost
        for purchase in forecast.purchases
        if purchase.cost and not purchase.unplaced_count
    }
    labels = [str(month) for month in range(month_count + 1)]
    full_in_month = forecast.full_in_month
    return [
        Table(
            "models",
            f"Hosts to buy by month {month_count}",
            [
                *map(Column, ("Model", "Hosts", "Of them with SMT off")),
                Column("Price", 0),
                Column("Cost", 0),
                Column("VMs that it cannot take"),
            ],
            [
                (
                    *(purchase.model.host.name, purchase.host_count, purchase.smt_off_count),
                    *(purchase.model.price, purchase.cost, purchase.unplaced_count),
                )
                for purchase in forecast.purchases
            ],
        ),
        LineChart(
            "Demand and capacity",
            Column("vCPUs"),
            labels,
            [
                Series("Demand", [demand.vcpus for demand in forecast.demand]),
                Series("Today's hosts", [forecast.vcpus_when_full] * len(labels)),
            ],
            "Months from now",
        ),
        BarChart(
            "Cost of each model", Column("Cost", 0), [*costs], [Series("Cost", [*costs.values()])]
        ),
        Table(
            "months",
            "By month",
            [*map(Column, ("Month", "VMs", "vCPUs", "Fits today's hosts"))],
            [
                (month, *demand, full_in_month is None or month < full_in_month)
                for month, demand in enumerate(forecast.demand)
            ],
            terminal_rows=25,
        ),
        Note(
            "New VMs have the sizes, tenants and boundaries of today's, and no VM moves. The fleet "
            "is full when the first is refused. Those that today's hosts refuse are packed on new "
            "hosts, with no spare."
        ),
    ]
