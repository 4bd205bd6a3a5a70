"""The compose file, whose commands and settings are run here without Docker."""

import json
import re
import shutil
from contextlib import ExitStack

import pytest
import yaml

import headrace
from headrace.embedding.serving import wait_until_ready
from headrace_bench.harness.wire import METADATA, WireConnection
from tests.deploy.containers import DOCKERFILE, IMAGE_VARIABLES, ROOT, Container, loopback_addresses
from tests.support.clusters import read
from tests.support.commands import eventually
from tests.support.kubernetes import require
from tests.support.records import batch_of, produce

SERVICES = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
BROKERS = {
    name: Container(["headrace", "serve"], IMAGE_VARIABLES | service["environment"])
    for name, service in SERVICES.items()
    if name != "etcd"
}


def test_ports_are_published_to_loopback_as_they_are_advertised():
    published = []
    for name, container in BROKERS.items():
        settings, service = container.settings(), SERVICES[name]
        assert settings.advertised_address == ("localhost", None)
        ports = settings.port, settings.http_port
        assert service["ports"] == [f"127.0.0.1:{port}:{port}" for port in ports]
        published += ports
    assert len(set(published)) == 6
    assert "ports" not in SERVICES["etcd"]


def test_its_services_form_a_cluster_for_the_host_and_for_containers(tmp_path):
    require("etcd")
    hosts = dict(zip(SERVICES, loopback_addresses(4), strict=True))
    check = json.loads(re.search(r"HEALTHCHECK .*?CMD (\[.*?\])\n", DOCKERFILE, re.DOTALL)[1])

    def start(name, container):
        own = dict.fromkeys(["0.0.0.0", "127.0.0.1", "localhost"], hosts[name])
        small = {"HEADRACE_HOT_SIZE": "8MiB"}
        places = {"/data/etcd": tmp_path / "store", "/data": tmp_path / name} | own
        places |= {"etcd:2379": f"{hosts['etcd']}:2379"} | {each: hosts[each] for each in BROKERS}
        moved = container.moved(places)
        log = tmp_path / f"{name}-{container.command[0]}.log"
        return Container(moved.command, moved.variables | small).start(stack, log)

    def brokers_at(address):
        with WireConnection(address) as wire:
            found = wire.call(METADATA, 4, topics=[]).brokers
        return sorted(f"{each.host}:{each.port}" for each in found)

    with ExitStack() as stack:
        peers = "--listen-peer-urls=http://localhost:2380"  # Its default, so that it is moved too.
        start("etcd", Container(["etcd", *SERVICES["etcd"]["command"], peers], {}))
        for name, broker in {name: start(name, each) for name, each in BROKERS.items()}.items():
            broker.wait_for(lambda broker=broker: "is ready" in broker.log, "start")
            health = start(name, Container(check, BROKERS[name].variables))
            assert health.process.wait(60) == 0, health.log
        outside = [f"{hosts[name]}:{each.settings().port}" for name, each in BROKERS.items()]
        inside = [f"{hosts[name]}:29092" for name in BROKERS]
        for addresses in (outside, inside):
            eventually(lambda addresses=addresses: brokers_at(addresses[0]) == addresses)
            with headrace.Producer(addresses[0]) as producer:
                producer.send("rows", addresses[0])
        assert read(inside[2], "rows") == [outside[0].encode(), inside[0].encode()]


@pytest.mark.parametrize("service", [None, "broker-0"], ids=["image", "compose"])
def test_a_killed_container_loses_no_acknowledged_write(tmp_path, hot_dir, service):
    """Only the volume outlasts the kill. `hot_dir` stands for the container's /dev/shm."""
    given = BROKERS[service].variables if service else IMAGE_VARIABLES
    storage = {k: v for k, v in given.items() if re.search("_DIR|DURABILITY|UNSYNCED", k)}
    alone = {"HEADRACE_PORT": "0", "HEADRACE_HTTP_PORT": "0", "HEADRACE_HOT_SIZE": "8MiB"}
    variables = {"HEADRACE_HOT_DIR": "/dev/shm"} | storage | alone
    places = {"/data": tmp_path / "volume", "/dev/shm": hot_dir / "shm"}
    container = Container(["headrace", "serve"], variables).moved(places)
    values = [b"%d" % number for number in range(200)]
    with ExitStack() as stack:
        broker = container.start(stack, tmp_path / "first.log")
        with WireConnection(str(wait_until_ready(broker)[0])) as wire:
            wire.create_topic("t", 1)
            for value in values:
                assert produce(wire, "t", batch_of(value)).error_code == 0
            broker.kill()
        shutil.rmtree(places["/dev/shm"], ignore_errors=True)
        broker = container.start(stack, tmp_path / "second.log")
        assert read(str(wait_until_ready(broker)[0]), "t") == values
        assert "WARN" not in broker.log
