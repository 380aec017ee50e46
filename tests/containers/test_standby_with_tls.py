"""A deployment with the standby overlay and TLS, which a node from outside joins. The last test kills its leaders."""

import json
import re
import shutil
import socket
import ssl
from functools import partial
from unittest.mock import patch
from urllib.parse import urlencode

import pytest

from refab import Client
from refab_common.bus.streams import ALL_STREAMS
from refab_ops.compose import certificates, startup
from refab_ops.services import LEASED_SERVICES
from support.containers.checkout import Checkout
from support.containers.engine import docker
from support.containers.jobs import await_success, run, run_after_reprogramming, submit
from support.deployment.compose import REPOSITORY
from support.deployment.doctor import diagnose
from support.waiting import wait_until


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Checkout(tmp_path_factory.mktemp("standby")) as site:
        site.copy_working_tree()
        site.advice = site.first_deploy("--standby --tls")
        yield site


@pytest.fixture
def client(site):
    with site.deployment.client() as client:
        yield client


def test_each_service_has_a_standby_and_each_stream_three_copies(site, client):
    assert client.url.startswith("https://")
    run_after_reprogramming(client)
    found = wait_until(lambda: not (one := diagnose(site)).troubles and one, "a sound cluster", 120)
    assert found.ok("services").count("with a standby") == len(LEASED_SERVICES)
    assert found.ok("streams").count("3 replicas") == len(ALL_STREAMS)
    query = "SELECT DISTINCT ssl FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE usename LIKE 'refab%'"
    assert site.compose("exec", "-T", "postgres", "psql", "-XAt", "-U", "postgres", "-c", query) == "t\n"


def test_an_outside_node_enrols_through_the_published_ports(site, client):
    """With the commands that the README gives, and those that they print."""
    site.shell(next(line for line in site.advice.splitlines() if "| refab login" in line))
    site.shell("refab users add grace --unix-user grace && refab tokens create grace")
    printed = site.shell("refab nodes join-token")
    assert f"copy {site.deployment.authority} to the host" in printed.stderr
    join = printed.stdout.strip()
    options = ["--network=host", f"--volume={site.deployment.authority}:/ca.pem:ro", "--env=REFAB_TLS_CA=/ca.pem"]
    options += ["--env=REFAB_MEMORY_CGROUPS=false", "--entrypoint=sh"]
    with site.other_container("node", options, ["-c", f"{join} --node outside"]):
        wait_until(lambda: "outside" in [node.name for node in client.nodes()], "the node to join", 120)
        client.cordon("n1")
        try:
            await_success(client, submit(client), node="outside")
        finally:
            client.uncordon("n1")
        client.remove_node("outside")


def test_prometheus_scrapes_the_gateway_and_answers_the_dashboard(site, client):
    """There is no stand-in for Grafana, so this starts the rest of what `--monitoring` would."""

    def ask(path):
        reply = site.compose("exec", "-T", "prometheus", "wget", "-qO-", f"http://127.0.0.1:9090/api/v1/{path}")
        return json.loads(reply)["data"]

    def query(expression):
        return ask(f"query?{urlencode({'query': expression})}")["result"]

    startup._ensure_metrics_token(site.deployment, client)
    token = (site.deployment.mounted / "prometheus/token").read_text()
    assert Client(client.url, token, client.ca).whoami().user.role == "viewer"
    site.compose("up", "--wait", "prometheus")
    wait_until(lambda: query("refab_commits_total"), "a scrape", 180)
    assert "RefabNodesUnreachable" in [rule["name"] for rule in ask("rules")["groups"][0]["rules"]]
    run(client, function="gzip")  # Some panels show only services that have done something since.
    panels = json.loads((REPOSITORY / "deploy/grafana-dashboard.json").read_text())["panels"]
    expressions = [target["expr"].replace("$__rate_interval", "1m") for one in panels for target in one["targets"]]
    # A rate needs two scrapes, and each leaves out a service that is slow to answer. No job is blocked.
    for expression in (one for one in expressions if "blocked" not in one):
        wait_until(partial(query, expression), f"a value of {expression}", 180)


def served_certificate(site, server):
    if server == "postgres":  # Its port is not published.
        script = (
            "import socket, ssl; plain = socket.create_connection(('postgres', 5432));"
            "plain.sendall(bytes.fromhex('0000000804d2162f')); plain.recv(1);"  # This asks PostgreSQL for TLS.
            "context = ssl.create_default_context(cafile='/run/secrets/ca.pem');"
            "secure = context.wrap_socket(plain, server_hostname='postgres');"
            "print(ssl.DER_cert_to_PEM_cert(secure.getpeercert(True)), end='')"
        )
        return site.compose("exec", "-T", "gateway", "python", "-c", script)
    port = site.deployment["GATEWAY_PORT" if server == "gateway" else "BUS2_PORT"]
    with socket.create_connection(("127.0.0.1", int(port))) as plain:
        if server != "gateway":
            plain.makefile("rb").readline()  # NATS greets before TLS begins.
        context = ssl.create_default_context(cafile=site.deployment.authority)
        with context.wrap_socket(plain, server_hostname="127.0.0.1") as secure:
            return ssl.DER_cert_to_PEM_cert(secure.getpeercert(binary_form=True))


def test_deploy_renews_certificates_without_a_restart(site):
    folder, servers = site.deployment.certificates, ("gateway", "nats2", "postgres")

    def await_the_files_being_served():
        for name in servers:
            text = (folder / f"{name}.pem").read_text()
            wait_until(lambda name=name, text=text: served_certificate(site, name) == text, f"{name}'s certificate")

    started_at = site.started_at()
    for name in servers:
        (folder / f"{name}.pem").unlink()
        with patch.object(certificates, "SERVER_DAYS", 10):
            certificates.ensure_certificate(folder, name, ["localhost", "127.0.0.1"])
        shutil.copy(folder / f"{name}.pem", site.deployment.mounted / name / "server.pem")
    for name in ("nats2", "postgres"):
        site.compose("exec", "-T", name, "sh", "-c", "kill -HUP 1")
    await_the_files_being_served()
    assert diagnose(site).warning("certificates").count("lasts 10 more days") == 3

    site.make("deploy")
    await_the_files_being_served()
    assert diagnose(site).warning("certificates") == ""
    assert site.started_at().items() <= started_at.items()


def test_users_go_on_through_the_second_gateway_and_an_upgrade_brings_the_first_back(site, client, tmp_path):
    client.add_user("ada")
    urls, token = ",".join(client.urls), client.create_token("ada").token
    ada = Client(urls, token, client.ca)
    job = ada.submit("echo before; until test -e /dev/shm/go; do sleep 0.2; done; echo after", folder="/").id
    followed = ada.stream_logs(job, follow=True)
    assert next(followed) == b"before\n"

    site.compose("kill", "gateway")

    site.compose("exec", "-T", "worker", "touch", "/dev/shm/go")
    assert list(followed) == [b"after\n"]
    (tmp_path / "given").write_text("uploaded\n")
    refab = f"cd {tmp_path} && REFAB_HOME={tmp_path}/ada refab"
    site.shell(f"{refab} login {urls} --ca {client.ca} <<END\n{token}\nEND")
    # Inside the job, the command has only the job's token, and the names that the gateways have among the containers.
    inside = "cat given && /opt/refab/bin/refab whoami"
    output = site.shell(f"{refab} run --sandbox --export none --input given -- sh -c '{inside}'").stdout
    assert output.startswith("uploaded\n")
    assert "https://gateway2:8400" in output

    site.make("upgrade")
    assert Client(client.urls[0], token, client.ca).whoami().user.name == "ada"
    assert [node.taints for node in client.nodes()] == [()]


def test_the_standbys_take_over_from_killed_leaders_without_one_nats_server(site, client):
    containers = site.containers()

    def last_took_the_lead(name):
        return re.findall(r'"time": "(\S+)".* leads', docker("logs", containers[name]["Id"]).stderr)[-1:]

    finished = run(client)
    leaders = [max(name, f"{name}-standby", key=last_took_the_lead) for name in LEASED_SERVICES]
    site.compose("kill", *leaders, "nats")
    run(client, function="gzip")
    assert client.logs(finished) == b"on n1\n"
    wait_until(lambda: diagnose(site).warning("services").count("no standby") == len(LEASED_SERVICES), "no standby")
    wait_until(lambda: "no current copy on nats" in diagnose(site).warning("streams"), "the lost copy")
    assert diagnose(site).broken("bus")
