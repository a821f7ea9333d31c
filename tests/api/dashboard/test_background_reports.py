import threading

from corepair.api.dashboard.background_reports import BackgroundReports
from corepair.reports.report import Report
from support.servers import wait_until


def test_report_is_built_once_and_returned_once():
    reports, ready, built_reports = BackgroundReports(None), threading.Event(), []

    def build_report():
        ready.wait()
        built_reports.append(Report(f"report {len(built_reports)}", []))
        return built_reports[-1]

    assert reports.poll_report("key", build_report) is None
    assert reports.poll_report("key", build_report) is None
    ready.set()
    assert wait_until(lambda: reports.poll_report("key", build_report)).title == "report 0"
    assert wait_until(lambda: reports.poll_report("key", build_report)).title == "report 1"
