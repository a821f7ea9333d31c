"""`corepair worker`: a Celery worker, or with --periodic the scheduler of periodic work."""

import os
import signal
from contextlib import closing
from pathlib import Path
from threading import Event

import click

from corepair.cli.database_errors import translate_database_errors
from corepair.cli.options import database_option, export_settings
from corepair.cli.output import EXIT_SUCCESS
from corepair.cli.parsing import Command
from corepair.placement.errors import InputError


@click.command("worker", cls=Command, exclusive=("concurrency", "periodic"))
@database_option
@click.option("--broker", metavar="URL", help="default: $COREPAIR_BROKER")
@click.option("--concurrency", default=2, metavar="N", help="concurrent jobs; default: 2")
@click.option(
    "--periodic",
    is_flag=True,
    help="run the periodic tasks and no jobs; several such processes elect one leader",
)
@click.option(
    "--alive-file", type=Path, metavar="PATH", help="touched every few seconds, for probes"
)
def command(
    database: str | None,
    broker: str | None,
    concurrency: int,
    periodic: bool,
    alive_file: Path | None,
) -> int:
    from corepair.control.jobs.scheduler import Scheduler
    from corepair.control.jobs.settings import JobSettings
    from corepair.control.registry import JOB_HANDLERS, PERIODIC_TASKS
    from corepair.control.runtime.process import initialize_process
    from corepair.control.service import Service
    from corepair.control.settings import Settings, read_settings

    export_settings(database=database, broker=broker)
    settings, job_settings = read_settings(Settings), read_settings(JobSettings)
    if concurrency < 1:
        raise InputError(f"--concurrency must be 1 or more, not {concurrency}")
    if job_settings.broker is None and not periodic:
        raise InputError(
            "set COREPAIR_BROKER to Redis's URL, here and for `corepair serve`; "
            "with no broker, `serve` runs the jobs itself"
        )
    if alive_file is not None and not os.access(alive_file.parent, os.W_OK):
        raise InputError(f"--alive-file: cannot write in {alive_file.parent}")
    on_heartbeat = alive_file.touch if alive_file else lambda: None
    with translate_database_errors():
        service = Service.open(settings, job_settings)
    initialize_process(settings)
    with closing(service):
        if periodic:
            stop_event = Event()
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(signal_number, lambda *_: stop_event.set())
            Scheduler(service, PERIODIC_TASKS).run_until_stopped(stop_event, on_heartbeat)
            return EXIT_SUCCESS
    from corepair.control.jobs.celery_worker import run_celery_worker

    return run_celery_worker(settings, job_settings, JOB_HANDLERS, concurrency, on_heartbeat)
