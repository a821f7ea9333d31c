import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from support.prerequisites import REPOSITORY

RELEASE_COMMIT = "4bc2e85"


@dataclass(frozen=True)
class Release:
    """The released source tree, which runs only in subprocesses."""

    directory: Path

    def run_python(self, *arguments, **environment):
        """Returns standard output. Raises AssertionError unless the exit status is 0."""
        python_path = f"{self.directory / 'src'}{os.pathsep}{self.directory / 'tests'}"
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | environment | {"PYTHONPATH": python_path},
            cwd=self.directory,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def run_script(self, name, *arguments, **environment):
        return self.run_python(Path(__file__).parent / "release" / name, *arguments, **environment)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    archive = subprocess.run(
        ["git", "archive", RELEASE_COMMIT], cwd=REPOSITORY, capture_output=True
    )
    if archive.returncode != 0:
        pytest.skip(f"use a full git clone: git archive {RELEASE_COMMIT} failed")
    release = Release(tmp_path_factory.mktemp("release"))
    subprocess.run(["tar", "-x", "-C", release.directory], input=archive.stdout, check=True)
    imported_file = release.run_python("-c", "import corepair; print(corepair.__file__)")
    assert Path(imported_file).is_relative_to(release.directory)
    return release
