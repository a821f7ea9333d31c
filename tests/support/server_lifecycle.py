"""Runs server operations on the simulated cloud, leaving the records that Nova 34 leaves."""

import uuid

from support.simulated_cloud import HOST, format_timestamp

FLAVOR_VCPUS = (1, 2, 4, 8)


class SimulatedServer:
    """Every operation completes at once, at the time of the cloud's clock."""

    def __init__(self, cloud, name, host="cmp1", vcpus=1, project="acme"):
        self.cloud, self.name = cloud, name
        cloud.flavors = cloud.flavors or [
            {"id": str(uuid.uuid4()), "name": f"m{n}", "vcpus": n, "ram": 1024 * n}
            for n in FLAVOR_VCPUS
        ]
        cloud.add_server(host, vcpus, project, name=name)
        self.record = cloud.servers[name]
        self.record["created"] = self._get_timestamp() + "Z"
        self._run_launch_action("create", ["_do_build_and_run_instance"], "active")

    @property
    def vm_state(self):
        return self.record["OS-EXT-STS:vm_state"]

    @property
    def is_running(self):
        return self.record["OS-EXT-STS:power_state"] == 1

    @property
    def vcpus(self):
        return self.record["flavor"]["vcpus"]

    def _get_timestamp(self):
        return format_timestamp(now=self.cloud.clock())

    def _build_event(self, method, host):
        return {"event": f"compute_{method}", "host": host, "finish_time": self._get_timestamp()}

    def _set_state(self, vm_state, **changes):
        changes.setdefault("power_state", {"active": 1, "paused": 3}.get(vm_state, 4))
        self.cloud.update_server(self.name, vm_state=vm_state, **changes)

    def _run_action(self, action, methods, vm_state, **changes):
        host, now = changes.get("host") or self.record[HOST], self._get_timestamp()
        record = {
            "action": action,
            "request_id": f"req-{uuid.uuid4()}",
            "start_time": now,
            "updated_at": now,
            "events": [self._build_event(method, host) for method in reversed(methods)],
        }
        self.cloud.actions.setdefault(self.name, []).insert(0, record)
        self._set_state(vm_state, **changes)

    def _run_launch_action(self, action, methods, vm_state, **changes):
        self.record["OS-SRV-USG:launched_at"] = self._get_timestamp() + ".000000"
        self._run_action(action, methods, vm_state, **changes)

    def _add_migration(self, migration_type, host, status):
        migration = self.cloud.add_migration(self.name, host, status)
        migration |= {"migration_type": migration_type, "created_at": self._get_timestamp()}
        return migration

    def _set_flavor(self, vcpus):
        self.record["flavor"] |= {"vcpus": vcpus, "ram": 1024 * vcpus, "original_name": f"m{vcpus}"}

    def stop(self):
        self._run_action("stop", ["stop_instance"], "stopped")

    def start(self):
        self._run_action("start", ["start_instance"], "active")

    def hard_reboot(self):
        self._run_action("reboot", ["reboot_instance"], "active")

    def pause(self):
        self._run_action("pause", ["pause_instance"], "paused")

    def unpause(self):
        self._run_action("unpause", ["unpause_instance"], "active")

    def rebuild(self):
        stop = ["stop_instance"] if self.vm_state == "stopped" else []
        self._run_launch_action("rebuild", ["rebuild_instance", *stop], self.vm_state)

    def evacuate(self, host, stop=False):
        """API 2.95 and later always `stop` the server."""
        self._add_migration("evacuation", host, "done")
        if stop or self.vm_state == "stopped":
            self._run_launch_action(
                "evacuate", ["rebuild_instance", "stop_instance"], "stopped", host=host
            )
        else:
            self._run_launch_action("evacuate", ["rebuild_instance"], "active", host=host)

    def live_migrate(self, host):
        self._add_migration("live-migration", host, "completed")
        methods = ["post_live_migration_at_destination"]
        self._run_action("live-migration", methods, self.vm_state, host=host)

    def resize(self, vcpus, host):
        """To the same size, it is a cold migration."""
        same_size = vcpus == self.vcpus
        self._migration = self._add_migration(
            "migration" if same_size else "resize", host, "finished"
        )
        self._migration["old_instance_type_id"] = FLAVOR_VCPUS.index(self.vcpus) + 1
        self._migration["new_instance_type_id"] = FLAVOR_VCPUS.index(vcpus) + 1
        self._state_before_resize = self.vm_state
        self._set_flavor(vcpus)
        changes = {"host": host, "power_state": self.record["OS-EXT-STS:power_state"]}
        self._run_launch_action(
            "migrate" if same_size else "resize", ["finish_resize"], "resized", **changes
        )

    def confirm_resize(self):
        self._migration["status"] = "confirmed"
        self._run_action("confirmResize", ["confirm_resize"], self._state_before_resize)

    def revert_resize(self):
        self._migration["status"] = "reverted"
        self._set_flavor(FLAVOR_VCPUS[self._migration["old_instance_type_id"] - 1])
        host = self._migration["source_compute"]
        self._run_launch_action(
            "revertResize", ["finish_revert_resize"], self._state_before_resize, host=host
        )

    def shelve(self):
        self._run_action("shelve", ["shelve_instance"], "shelved")

    def shelve_and_offload(self):
        """As with Nova's default `shelved_offload_time` of 0."""
        self._run_action("shelve", ["shelve_instance"], "shelved_offloaded", host=None)

    def offload(self):
        methods = ["shelve_offload_instance"]
        self._run_action("shelveOffload", methods, "shelved_offloaded", host=None)

    def offload_periodically(self):
        event = self._build_event("shelve_offload_instance", self.record[HOST])
        self.cloud.actions[self.name][0]["events"].insert(0, event)
        self._set_state("shelved_offloaded", host=None)

    def unshelve(self, host):
        if self.vm_state == "shelved":
            self._run_action("unshelve", ["start_instance"], "active")
        else:
            self._run_launch_action("unshelve", ["unshelve_instance"], "active", host=host)

    def delete(self):
        self.record["OS-SRV-USG:terminated_at"] = self._get_timestamp() + ".000000"
        self._run_action("delete", ["terminate_instance"], "deleted", status="DELETED")
