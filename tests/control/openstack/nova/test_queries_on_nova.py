"""Paging on real Nova, whose page size in the lab is 3."""

import pytest

from corepair.control.openstack.connection import get_cloud_client
from corepair.control.openstack.nova import queries
from support.cloud import HOSTS

pytestmark = pytest.mark.openstack


def test_read_nodes_continues_after_a_page_with_an_unmapped_hypervisor(lab):
    with lab.site.unmap_host("cmp2"):
        first_page = lab.call_nova("GET", "/os-hypervisors/detail")
        nodes = queries.read_compute_nodes(get_cloud_client(lab.service))
    assert (len(first_page["hypervisors"]), "hypervisors_links" in first_page) == (2, False)
    assert nodes.by_host.keys() == {*HOSTS} - {"cmp2"}
    assert "no hypervisor for cmp2" in nodes.notes[0]


def test_read_actions_reads_every_page(lab):
    server_id = lab.boot_server()
    for action in ("lock", "unlock") * 2:
        lab.call_nova("POST", f"/servers/{server_id}/action", {action: None})
    actions = queries.read_actions(get_cloud_client(lab.service), server_id, 0)
    assert [record.action for record in actions] == ["create", "lock", "unlock", "lock", "unlock"]
