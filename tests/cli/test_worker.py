import pytest

from corepair.cli.main import main


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "set COREPAIR_BROKER"),
        ("--broker redis://unused.invalid --concurrency 0", "must be 1 or more"),
        ("--periodic --alive-file missing/alive", "cannot write in missing"),
        ("--periodic", "has no schema; run `corepair database migrate`"),
    ],
)
def test_worker_with_invalid_configuration_reports_cause(
    arguments, message, monkeypatch, tmp_path, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COREPAIR_BROKER", "")
    monkeypatch.setenv("COREPAIR_MIGRATE", "false")
    assert main(["worker", *arguments.split()]) == 2
    assert message in capsys.readouterr().err
