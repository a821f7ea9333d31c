"""`corepair agents`: the service's node agents, and the security posture."""

import sys

import click

from corepair.cli.client import quote_path_segment
from corepair.cli.options import parse_duration_seconds
from corepair.cli.report_output import ReportOutput, csv_option, html_option
from corepair.cli.service_group import ServiceContext, ServiceGroup
from corepair.placement.errors import InputError

command = ServiceGroup("agents", default_action="list")

_finding_argument = click.argument("finding", help="such as retbleed")
_hosts_argument = click.argument("hosts", nargs=-1, required=True, metavar="HOST...")


@command.command("list")
@click.pass_obj
def list_agents(service: ServiceContext) -> None:
    """list every agent, with its findings"""
    agents = list(service.client.iter_items("/v1/agents"))
    if not service.json_output:
        for agent in agents:
            agent["findings"] = [finding["code"] for finding in agent["findings"]]
            agent["would_loosen"] = (
                len(agent["would_loosen"]) if agent["holds_newer_policy"] else None
            )
    keys = "host agent adopted boundary agent_version seen_at findings would_loosen"
    service.print_list(agents, keys)


@command.command("show")
@click.argument("host")
@click.pass_obj
def show_agent(service: ServiceContext, host: str) -> None:
    """show one agent"""
    agent = service.client.get(f"/v1/agents/{quote_path_segment(host)}")
    if not service.json_output:
        agent["findings"] = [finding["summary"] for finding in agent["findings"]]
        agent["cpu_findings"] = [finding["name"] for finding in agent["cpu_findings"] or ()]
        agent["accepted_findings"] = [
            acceptance["finding"]
            for acceptance in agent["accepted_findings"]
            if acceptance["in_effect"]
        ]
    service.print_record(agent)


@command.command("enrolment")
@click.option("--hosts", "host_count", type=int, default=1, metavar="N", help="default: 1")
@click.option(
    "--expires-in", type=parse_duration_seconds, default="1d", metavar="TIME", help="default: 1d"
)
@click.pass_obj
def create_enrolment(service: ServiceContext, host_count: int, expires_in: float) -> None:
    """create a token with which hosts enrol, and print it alone on standard output"""
    body = {"hosts": host_count, "expires_in_seconds": round(expires_in)}
    enrolment = service.client.post("/v1/enrolments", body)
    print(f"Enrolment {enrolment['id']}, shown only this once:", file=sys.stderr)
    service.print_result(enrolment, enrolment["token"])


@command.command("revoke")
@click.argument("host")
@click.option("--forget", is_flag=True, help="also delete what it measured")
@click.pass_obj
def revoke_agent(service: ServiceContext, host: str, forget: bool) -> None:
    """revoke a host's tokens, so that it can enrol again"""
    service.client.delete(f"/v1/agents/{quote_path_segment(host)}", forget=forget)
    service.print_result({"host": host, "revoked": True}, f"Revoked {host}.")


@command.command("confirm")
@click.argument("hosts", nargs=-1, metavar="[HOST]...")
@click.option("--all", "all_hosts", is_flag=True, help="every agent that is waiting")
@click.pass_obj
def confirm_policy(service: ServiceContext, hosts: tuple[str, ...], all_hosts: bool) -> None:
    """after a restore, let agents apply the database's policy even where it is looser"""
    if all_hosts == bool(hosts):
        raise InputError("name the hosts, or pass --all")
    result = service.client.post("/v1/policy-confirmations", {"hosts": list(hosts) or None})
    service.print_result(result, f"Confirmed for {len(result['confirmed'])} agents.")


@command.command("accept")
@_finding_argument
@_hosts_argument
@click.option("--reason", required=True, help="for the audit log")
@click.pass_obj
def accept_finding(
    service: ServiceContext, finding: str, hosts: tuple[str, ...], reason: str
) -> None:
    """stop counting a CPU finding against these hosts"""
    body = {"finding": finding, "hosts": list(hosts), "reason": reason}
    result = service.client.post("/v1/finding-acceptances", body)
    service.print_result(result, f"Accepted {finding} on {', '.join(hosts)}.")


@command.command("withdraw")
@_finding_argument
@_hosts_argument
@click.pass_obj
def withdraw_acceptance(service: ServiceContext, finding: str, hosts: tuple[str, ...]) -> None:
    """count an accepted CPU finding against these hosts again"""
    body = {"finding": finding, "hosts": list(hosts)}
    result = service.client.post("/v1/finding-withdrawals", body)
    service.print_result(result, f"Withdrew {finding} on {', '.join(hosts)}.")


@command.command("posture")
@click.option("--vms", "max_vms", type=int, default=100, metavar="N", help="the maximum to list")
@click.option("--table", metavar="NAME", help="isolation, exposed, findings or accepted")
@csv_option
@html_option
@click.pass_obj
def show_posture(
    service: ServiceContext, max_vms: int, table: str | None, csv: str | None, html: str | None
) -> int:
    """show what is enforced, what is exposed, and for how long"""
    from corepair.reports.posture import build_posture_report

    document = service.client.get("/v1/reports/posture", max_exposed_vms=max_vms)
    output = ReportOutput(service.json_output, csv, html, table)
    return output.write_report(build_posture_report(document))
