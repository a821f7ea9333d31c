"""Wakes long-polling requests when their host changes, with one polling task per process."""

import asyncio
import signal

from corepair.control.service import Service

POLL_INTERVAL_SECONDS = 0.1


def _is_server_stopping() -> bool:
    # uvicorn sends the shutdown event only after open requests have finished.
    server = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    return bool(getattr(server, "should_exit", False))


class HostChangeNotifier:
    """There is one instance per process. Use it only from the event loop."""

    def __init__(self, service: Service) -> None:
        self._store = service.store
        self._waiters: dict[asyncio.Future[bool], tuple[str, int | None]] = {}
        self._poll_task: asyncio.Task[None] | None = None

    async def wait_for_change(
        self, host: str, revision: int | None, timeout_seconds: float
    ) -> bool:
        """Return whether the revision of `host` differs from `revision` within the timeout.

        The revision also changes when one of the host's VMs does.
        """
        future = asyncio.get_running_loop().create_future()
        self._waiters[future] = (host, revision)
        if self._poll_task is None or self._poll_task.done():
            self._poll_task = asyncio.create_task(self._poll_host_versions())
        try:
            return bool(await asyncio.wait_for(future, timeout_seconds))
        except TimeoutError:
            return False
        finally:
            del self._waiters[future]

    async def _poll_host_versions(self) -> None:
        while self._waiters:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            is_stopping, current_revisions = _is_server_stopping(), self._store.cache.host_revisions
            for future, (host, revision) in self._waiters.items():
                if (is_stopping or current_revisions.get(host) != revision) and not future.done():
                    future.set_result(not is_stopping)
