"""Renders statements and reconciliations to bytes, so that rendering runs in the child process."""

from dataclasses import dataclass
from datetime import tzinfo
from decimal import Decimal

import msgspec

from corepair.control.billing.bills import BilledItem, read_bill
from corepair.control.billing.reconcile import reconcile_bill
from corepair.control.billing.report import build_statement, clip_period_to_now
from corepair.control.billing.times import Period
from corepair.control.service import Service
from corepair.reports.billing import build_reconciliation_report, build_statement_report
from corepair.reports.output import OutputFormat, render_report

Bill = bytes | list[BilledItem]
"""A file's content, or its parsed items."""


@dataclass(frozen=True, slots=True)
class ReportRequest:
    period: Period
    zone: tzinfo
    format: OutputFormat
    table: str | None

    def render_statement(
        self,
        service: Service,
        tenant: str | None,
        for_operator: bool,
        with_vms: bool,
        core_hour_cost: Decimal | None,
    ) -> bytes:
        statement = build_statement(
            service,
            self.period,
            tenant=tenant,
            for_operator=for_operator,
            with_vms=with_vms or self.table == "vms",
            core_hour_cost=core_hour_cost,
        )
        if self.format == "json":
            return msgspec.json.encode(statement)
        report = build_statement_report(statement, all_columns=self.format == "csv")
        return render_report(report, self.format, self.table)

    def render_reconciliation(
        self, service: Service, bill: Bill, source: str, tolerance_hours: float
    ) -> bytes:
        if isinstance(bill, bytes):
            bill = read_bill(bill, source, clip_period_to_now(service, self.period), self.zone)
        result = reconcile_bill(service, self.period, bill, source, tolerance_hours)
        if self.format == "json":
            return msgspec.json.encode(result)
        return render_report(build_reconciliation_report(result), self.format, self.table)
