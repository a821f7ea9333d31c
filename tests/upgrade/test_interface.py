"""The release's commands, options, settings and error codes still exist."""

import json
import pkgutil
import re
from dataclasses import fields
from importlib import import_module

import pytest

import corepair.control
from corepair.agents.nova.scheduling_client import PluginOptions
from corepair.control.errors import ERROR_CODES
from corepair.control.settings import SettingsSection

pytestmark = pytest.mark.upgrade


@pytest.fixture(scope="module")
def interface(release):
    return json.loads(release.run_script("write_interface.py"))


def test_every_command_and_option_exists(interface, command):
    assert len(interface["commands"]) > 90
    for words, options in interface["commands"]:
        result = command(*words, "--help")
        assert result.status == 0, (words, result.err)
        assert set(options) <= set(re.findall(r"--?[\w-]+", result.out)), words


def test_every_setting_exists(interface):
    for module in pkgutil.walk_packages(corepair.control.__path__, "corepair.control."):
        if module.name.endswith("settings"):
            import_module(module.name)
    names = {name for each in SettingsSection.__subclasses__() for name in each.model_fields}
    assert "billing_zone" in interface["settings"]
    assert set(interface["settings"]) <= names
    assert set(interface["filter_options"]) <= {field.name for field in fields(PluginOptions)}


def test_every_error_code_keeps_its_http_status(interface):
    statuses = {code: status for code, (status, _) in ERROR_CODES.items()}
    assert interface["error_statuses"].items() <= statuses.items()
