"""Locates a suite's external prerequisites, or skips and names them. CI fails on any skip."""

import os
import shutil
import socket
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
COREPAIR = [sys.executable, "-m", "corepair.cli"]


def get_shared_path(relative):
    """A file or directory of the third-party data."""
    root = os.environ.get("COREPAIR_SHARED")
    if not root or not Path(root, relative).exists():
        pytest.skip(f"set COREPAIR_SHARED to the directory that holds {relative}")
    return Path(root, relative).resolve()


def find_program(name, package):
    path = shutil.which(name)
    if path is None:
        pytest.skip(f"install {package}: {name} is not on PATH")
    return path


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
