from corepair.reports.output import render_report
from corepair.reports.posture import build_posture_report
from corepair.reports.terminal import render_text

TIMESTAMP = "2026-01-01T00:00:00Z"
FINDING = {
    "code": "x",
    "hosts": 1,
    "some_hosts": ["`h`"],
    "since": TIMESTAMP,
    "summary": "<b>no hook",
}
POSTURE = {
    "at": TIMESTAMP,
    "hosts": 1,
    "hosts_adopted": 1,
    "hosts_with_hypervisor_exposed": 0,
    "unknown_vms": 0,
    "agents": {"none": 0, "silent": 0},
    "isolation": {},
    "exposed_vms": [],
    "accepted_findings": [],
    "findings": [FINDING | {"fix": "run `echo off > control`"}],
    "alerts": ["Run `corepair agents confirm`."],
    "limits": "",
}


def test_html_renders_commands_as_code_and_keeps_names():
    report = build_posture_report(POSTURE)
    page = render_report(report, "html").decode()
    assert "run <code>echo off &gt; control</code>" in page
    assert "<code>corepair agents confirm</code>" in page
    assert ">`h`<" in page
    assert "&lt;b&gt;no hook" in page
    assert "`echo off > control`" in render_text(report)
    assert b"`echo off > control`" in render_report(report, "csv", "findings")
