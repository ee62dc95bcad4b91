"""docker-compose.yml, as Compose itself reads it. No Docker engine is needed, and no container runs."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from rlj_om.private_server import conda_program

FILE = Path(__file__).parents[1] / "docker-compose.yml"
SINGLE = ["plain", "redis8", "stack"]
NODES = ["node1", "node2", "node3"]


def read(*options):
    compose = conda_program("docker-compose", "5.5")
    command = [compose, "--file", FILE, *options, "config", "--format", "json"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.fixture(scope="module")
def services():
    return read("--profile", "cluster")


def test_the_cluster_starts_only_with_its_profile(services):
    assert sorted(read()) == SINGLE
    assert sorted(services) == sorted([*SINGLE, *NODES, "init"])


def test_images_are_pinned_to_a_patch_release(services):
    for service in services.values():
        assert re.fullmatch(r"[\w/-]+:\d+\.\d+\.\d+(-v\d+)?", service["image"])


def test_ports_are_distinct_and_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == len(ports) == len(SINGLE + NODES)


@pytest.mark.parametrize("name", SINGLE + NODES)
def test_a_server_has_a_health_check_and_keeps_its_data(services, name):
    service = services[name]
    assert "ping" in service["healthcheck"]["test"][-1]
    assert [(volume["source"], volume["target"]) for volume in service["volumes"]] == [(name, "/data")]
    arguments = service["environment"]["REDIS_ARGS"] if name == "stack" else " ".join(service["command"])
    assert "--appendonly yes" in arguments


@pytest.mark.parametrize("name", NODES)
def test_the_address_that_a_node_announces_reaches_it_from_the_host(services, name):
    node = services[name]
    options = dict(zip(node["command"][1::2], node["command"][2::2], strict=True))
    port = options["--port"]
    assert options["--cluster-announce-ip"] == "127.0.0.1"
    assert name == "node1" or node["network_mode"] == "service:node1"
    assert (port, int(port)) in [(each["published"], each["target"]) for each in services["node1"]["ports"]]
    assert node["environment"]["PORT"] == port
    assert f"127.0.0.1:{port}" in services["init"]["command"][-1]
