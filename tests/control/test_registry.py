import pickle
import pkgutil
import subprocess
import sys
from typing import get_args

from corepair.control.db import tables
from corepair.control.db.schema import TABLE_MODULES
from corepair.control.jobs.records import JobKind
from corepair.control.registry import JOB_HANDLERS, PERIODIC_TASKS


def test_job_kinds_keep_their_stored_names():
    expected = {"openstack_sync", "pack", "plan", "whatif"}
    assert set(JOB_HANDLERS) == set(get_args(JobKind)) == expected


def test_periodic_tasks_keep_their_stored_names():
    assert [task.name for task in PERIODIC_TASKS] == [
        "audit_fleet",
        "execute_plans",
        "follow_ledger",
        "openstack_full_sync",
        "openstack_sync",
        "prune_jobs_and_plans",
        "recover_jobs",
        "roll_up_samples",
        "send_jobs",
        "tend_plans",
    ]


def test_handlers_and_tasks_can_be_sent_to_a_spawned_process():
    registry = (JOB_HANDLERS, PERIODIC_TASKS)
    assert pickle.loads(pickle.dumps(registry)) == registry


def test_every_table_module_is_listed():
    modules = pkgutil.iter_modules(tables.__path__, f"{tables.__name__}.")
    assert {module.__name__ for module in TABLE_MODULES} == {module.name for module in modules}


def test_importing_the_registry_loads_no_solver_sdk_or_broker_library():
    script = (
        "import sys, corepair.control.registry; "
        "print(sorted({'ortools', 'openstack', 'celery'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
