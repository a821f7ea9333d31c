import subprocess
from datetime import timedelta

import pytest
from redis import Redis

from corepair.control.db.tables import get_utc_now
from corepair.control.db.tables.jobs import jobs
from corepair.control.errors import Problem
from corepair.control.jobs.broker import QUEUE_NAME, Broker
from corepair.control.jobs.queue import submit_job
from corepair.control.jobs.settings import JobSettings
from corepair.control.service import Service
from corepair.control.settings import Settings
from support.prerequisites import find_free_port, find_program


@pytest.fixture
def create_service(sqlite_url):
    services = []

    def service_on(broker):
        services.append(Service(Settings(database=sqlite_url), JobSettings(broker=broker)))
        return services[-1]

    yield service_on
    for service in services:
        service.close()


def test_queued_job_is_republished_only_if_its_message_is_lost(create_service, redis):
    service, client = create_service(redis.url), Redis.from_url(redis.url)
    submit_job(service, "test_kind", {}, "test")
    with service.database.write() as connection:
        connection.execute(jobs.update(), {"sent_at": get_utc_now() - timedelta(seconds=60)})
    service.get_singleton(Broker).republish_jobs()
    assert client.llen(QUEUE_NAME) == 1
    client.flushall()
    service.get_singleton(Broker).republish_jobs()
    assert client.llen(QUEUE_NAME) == 1


def test_submit_succeeds_and_republish_raises_during_a_redis_outage(create_service):
    service = create_service(f"redis://:hunter2@127.0.0.1:{find_free_port()}/0")
    assert submit_job(service, "test_kind", {}, "test").state == "queued"
    Broker(service).publish_job(1, [2, 3])
    with pytest.raises(Problem, match="Redis did not answer") as outage:
        service.get_singleton(Broker).republish_jobs()
    assert "hunter2" not in str(outage.value)


def test_rediss_url_verifies_the_certificate(create_service, spawn, tmp_path):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", find_free_port()
    openssl_command = [
        find_program("openssl", "openssl"),
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
    ]
    openssl_command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        [*openssl_command, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    options = ["--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--tls-auth-clients", "no"]
    options += ["--tls-cert-file", certificate, "--tls-key-file", key, "--save", ""]
    server = spawn(find_program("redis-server", "redis-server"), *options)
    server.wait_until(lambda: "Ready to accept" in server.log.read_text())
    url = f"rediss://127.0.0.1:{port}/0"
    trusted_url = f"{url}?ssl_ca_certs={certificate}"
    for rejected_url in (
        url,
        f"{url}?ssl_check_hostname=true",
        trusted_url.replace("127.0.0.1", "localhost"),
    ):
        with pytest.raises(Problem, match="certificate verify failed"):
            create_service(rejected_url).get_singleton(Broker).republish_jobs()
    service = create_service(trusted_url)
    submit_job(service, "test_kind", {}, "test")
    service.get_singleton(Broker).publish_job(1, [2, 3])
    assert Redis.from_url(trusted_url).llen(QUEUE_NAME) == 3
