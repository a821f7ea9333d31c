import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Each module of tests/support whose name ends in _fixtures offers its fixtures to every test.
pytest_plugins = sorted(
    f"support.{path.stem}" for path in Path(__file__).parent.glob("support/*_fixtures.py")
)


def _fail_skips(report):
    if report.skipped and os.environ.get("COREPAIR_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped while COREPAIR_NO_SKIPS is set: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skips((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skips((yield))
