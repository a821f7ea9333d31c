"""A size-bounded disk queue of sample batches, one file each, kept until acknowledged."""

import json
import logging
import secrets
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from corepair.agents.node.files import write_atomically
from corepair.agents.protocol import MAX_BATCHES_PER_DELIVERY, Sample, SampleBatch

MAX_BYTES = 64 * 2**20
MAX_DELIVERY_BYTES = 512 * 2**10
MAX_BATCH_SAMPLES = 1_000
_BLOCK_BYTES = 4096
_SUFFIX = ".v1.json"

log = logging.getLogger(__name__)


class Spool:
    """One thread may add while another delivers."""

    def __init__(self, directory: Path, max_bytes: int = MAX_BYTES) -> None:
        directory.mkdir(exist_ok=True)
        for temporary_path in directory.glob(".*.draft"):
            temporary_path.unlink()
        self.directory = directory
        self.max_bytes = max_bytes
        self.stream = secrets.token_hex(8)
        self._sequence = 0
        self._boot_time = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        self._sizes = {path: path.stat().st_size for path in sorted(directory.glob("*" + _SUFFIX))}
        """Oldest first."""
        self._last_file_number = max((int(path.name[:12]) for path in self._sizes), default=0)

    def read_clock(self) -> float:
        """The stream's clock, which never steps."""
        return round(self._boot_time + time.clock_gettime(time.CLOCK_BOOTTIME), 3)

    def add_samples(self, samples: Sequence[Sample]) -> None:
        for start in range(0, len(samples), MAX_BATCH_SAMPLES):
            self._sequence += 1
            self._last_file_number += 1
            batch_samples = tuple(samples[start : start + MAX_BATCH_SAMPLES])
            text = json.dumps(asdict(SampleBatch(self.stream, self._sequence, batch_samples)))
            path = self.directory / f"{self._last_file_number:012}{_SUFFIX}"
            write_atomically(path, text)
            self._sizes[path] = len(text)
        sizes = {path: max(size, _BLOCK_BYTES) for path, size in self._sizes.copy().items()}
        excess_bytes = sum(sizes.values()) - self.max_bytes
        for path, size in sizes.items():
            if excess_bytes <= 0:
                break
            log.warning("the spool is full: dropping %s, whose time will be unobserved", path.name)
            self.remove_batches([path])
            excess_bytes -= size

    def build_delivery(self, limit: int = MAX_BATCHES_PER_DELIVERY) -> tuple[list[Path], Any]:
        """The oldest batches of one stream, as files and as a `SampleDelivery`'s JSON."""
        paths: list[Path] = []
        batches: list[Any] = []
        remaining_bytes = MAX_DELIVERY_BYTES
        for path, size in self._sizes.copy().items():
            try:
                batch = json.loads(path.read_bytes())
                stream = batch["stream"]
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.warning("dropping %s from the spool: %s", path.name, error)
                self.remove_batches([path])
                continue
            remaining_bytes -= size
            if batches and (
                stream != batches[0]["stream"] or remaining_bytes < 0 or len(batches) == limit
            ):
                break
            paths.append(path)
            batches.append(batch)
        current = batches and batches[0]["stream"] == self.stream
        return paths, {"sent_at": self.read_clock() if current else time.time(), "batches": batches}

    def remove_batches(self, paths: Sequence[Path]) -> None:
        for path in paths:
            self._sizes.pop(path, None)
            path.unlink(missing_ok=True)
