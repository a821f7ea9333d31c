"""The manual's examples work, and its links and options exist.

Blocks fenced as `sh` run in order, in an empty directory for each page. A block with a title is
first written to that file. Blocks fenced as `console` need a service or a cloud, so only their
commands' words are checked.
"""

import os
import re
import shlex
import subprocess
import sys

import pytest

from corepair.cli.command_table import COMMANDS
from support.prerequisites import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
BLOCK = re.compile(r'^ *```(\w+)(?: title="([^"]+)")?\n(.*?)^ *```$', re.MULTILINE | re.DOTALL)


def parametrize_pages_containing(text):
    pages = [page for page in PAGES if text in page.read_text()]
    return pytest.mark.parametrize(
        "page", pages, ids=lambda page: str(page.relative_to(REPOSITORY))
    )


def list_actions(usage):
    """The subcommands and positional choices in Click's help, or in the agent's argparse help."""
    names = re.findall(r"^  ([a-z]+) ", usage.partition("\nCommands:\n")[2], re.M)
    names += "|".join(re.findall(r"^  \[([a-z|]+)\]", usage, re.M)).split("|")
    if usage.startswith("usage:"):
        positionals = usage.partition("\noptions:")[0]
        names += re.findall(r"^    ([a-z]+)\b", positionals, re.M)
        names += ",".join(re.findall(r"^  \{(.*)\}", positionals, re.M)).split(",")
    return set(names) - {""}


@parametrize_pages_containing("```sh\n")
def test_the_examples_run(page, tmp_path):
    launcher, directory = tmp_path / "corepair", tmp_path / "work"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m corepair.cli "$@"\n')
    launcher.chmod(0o755)
    directory.mkdir()
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    for language, title, text in BLOCK.findall(page.read_text()):
        if title:
            (directory / title).write_text(text)
        elif language == "sh":
            # Exit status 1 means a partial result, which examples may show.
            script = "trap '[ $? = 1 ] || exit 2' ERR\n" + text
            done = subprocess.run(
                ["bash", "-c", script],
                cwd=directory,
                env=environment,
                capture_output=True,
                text=True,
            )
            assert done.returncode in (0, 1), f"{text}\n{done.stderr}"
            assert "Traceback" not in done.stderr


@parametrize_pages_containing("```console\n")
def test_the_commands_that_are_not_run_use_real_options(page, command):
    for language, _, text in BLOCK.findall(page.read_text()):
        lines = text.replace("\\\n", " ") if language == "console" else ""
        for program, rest in re.findall(
            r"(?:^|[\s(])(corepair|corepair-agent) +([a-z][^\n|;&#)]*)", lines
        ):
            words = ["agent"] * (program != "corepair") + rest.split()
            known = usage = command("--help").out
            path = []
            for word in words:
                if word not in list_actions(usage):
                    break
                path.append(word)
                usage = command(*path, "--help").out
                known += usage
            assert path, f"{program} {rest}"
            for option in re.findall(r"(?<!\S)--[a-z-]+", rest):
                assert re.search(rf"{option}(?![a-z-])", known), f"{option} in {program} {rest}"


@parametrize_pages_containing("](")
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}


def test_the_command_reference_names_exactly_the_commands(command):
    rows = re.findall(r"^\| (`.*?`) \|", (REPOSITORY / "docs/commands.md").read_text(), re.M)
    named = {words[0]: words[1:] for words in (row.replace("`", "").split() for row in rows)}
    assert named.keys() == COMMANDS.keys()
    for name, actions in named.items():
        assert set(actions) == list_actions(command(name, "--help").out), name
