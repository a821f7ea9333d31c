"""Runs the command in the test's process, in an empty directory."""

import json
from dataclasses import dataclass

import pytest


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    from corepair.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COREPAIR_SERVER", raising=False)

    def run_command(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run_command
