import contextlib
import os
import re
import signal
import subprocess

import httpx

from support.prerequisites import COREPAIR, find_free_port
from support.servers import wait_until


def test_demo_without_terminal_prints_gain_and_serves_in_background(tmp_path):
    port, real_database = find_free_port(), tmp_path / "real.db"
    done = subprocess.run(
        [*COREPAIR, "demo", "--port", str(port)],
        env=os.environ | {"COREPAIR_DATABASE": f"sqlite:///{real_database}"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
    )
    try:
        assert "stranded thread" in done.stdout
        assert float(re.search(r"SMT off, packed +[\d,]+ +([\d.]+)x", done.stdout)[1]) > 1.5
        overview = httpx.get(re.search(r"signed in: (\S+)", done.stdout)[1], follow_redirects=True)
        assert "Needs attention" in overview.text
        assert not real_database.exists()
    finally:
        os.kill(int(re.search(r"kill (\d+)", done.stdout)[1]), signal.SIGTERM)

    def has_stopped():
        with contextlib.suppress(httpx.TransportError):
            return not httpx.get(f"http://127.0.0.1:{port}/healthz")
        return True

    wait_until(has_stopped, "the demo to stop")
