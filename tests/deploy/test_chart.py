"""The Helm chart: what Kubernetes makes of it, and what a broker does."""

import copy
import json
import ssl
from contextlib import ExitStack, closing, suppress
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

import pytest
import trustme

import headrace
from headrace.connection.address import Endpoint
from headrace.connection.web_client import WebClient
from headrace.units import MIB
from headrace_bench.harness.etcd import Etcd, MutualTls
from tests.deploy.containers import (
    NAMESPACE,
    Container,
    helm_template,
    loopback_addresses,
    render,
    stateful_set,
)
from tests.support.etcd import LOGIN, turn_auth_on
from tests.support.kubernetes import api_server

PASSWORD = "a $(pass) `word` \\n"
SECRETS = {
    "first": {"password": PASSWORD},
    "store-user": {"username": LOGIN["etcd_user"], "password": LOGIN["etcd_password"]},
    "s3": {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"},
}
GUARDED = {
    "etcd": {
        "endpoints": ["https://etcd:2379"],
        "tlsSecret": "store",
        "clientCertificate": True,
        "userSecret": "store-user",
    },
    "auth": {"mode": "sasl", "passwordSecret": "first", "superUsers": ["ada", "bob"]},
    "tlsSecret": "brokers",
}
EVERYTHING = GUARDED | {
    "brokers": 5,
    "auth": GUARDED["auth"] | {"mode": "sasl,mtls"},
    "objectStoreSecret": "s3",
    "hot": {"sizeMiB": 2_000_000, "pmemStorageClass": "pmem"},
    "data": {"size": "2Ti", "storageClass": "fast"},
    "cpu": 1.5,
    "antiAffinity": "preferred",
    "imagePullSecrets": ["123"],
    "serviceAccountName": "uploader",
    "nodeSelector": {"pmem": "true"},
    "tolerations": [{"key": "storage", "operator": "Exists"}],
    "podAnnotations": {"note": 'a: "b"'},
    "settings": {
        "object_store": "s3://bucket/feed",
        "object_endpoint": "http://127.0.0.1:1",
        "max_message_size": 10_000_000,
        "auto_create_topics": False,
        "allowed_hosts": ["feed.example"],
        "rack": "$(POD_NAME): #1",
    },
}


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        namespace = {"metadata": {"name": NAMESPACE, "labels": labels}}
        assert server.ask("api/v1/namespaces", namespace) == (201, "")
        yield server


def made_by(brokers):
    """The claims and the pod, which Kubernetes checks more closely than their templates."""
    claims, pod = (
        brokers["spec"].get("volumeClaimTemplates", []),
        copy.deepcopy(brokers["spec"]["template"]),
    )
    pod["metadata"]["name"] = f"{brokers['metadata']['name']}-0"
    for name in (claim["metadata"]["name"] for claim in claims):
        pod["spec"]["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
    return [
        *({"apiVersion": "v1", "kind": "PersistentVolumeClaim"} | claim for claim in claims),
        {"apiVersion": "v1", "kind": "Pod"} | pod,
    ]


@pytest.mark.parametrize(
    ("values", "release"),
    [({}, "feed"), ({"brokers": 1}, "no"), (GUARDED, "a" * 52), (EVERYTHING, "headrace")],
)
def test_a_real_api_server_accepts_it_and_its_pods_as_restricted(kubernetes, values, release):
    objects = render(values, release)
    kinds = sorted(each["kind"] for each in objects)
    assert kinds == [
        *("Deployment", "PodDisruptionBudget", "Role", "RoleBinding"),
        *("Service", "Service", "ServiceAccount", "StatefulSet"),
    ]
    workloads = [each for each in objects if each["kind"] in ("Deployment", "StatefulSet")]
    for each in [*objects, *(made for workload in workloads for made in made_by(workload))]:
        assert kubernetes.dry_run(each, NAMESPACE) == (201, "")


def test_that_server_refuses_a_misspelt_field_and_a_pod_of_roots(kubernetes):
    brokers = stateful_set(render({}))
    misspelt = json.loads(json.dumps(brokers).replace("livenessProbe", "livelinessProbe"))
    status, reason = kubernetes.dry_run(misspelt, NAMESPACE)
    assert (status, "livelinessProbe" in reason) == (400, True)
    pod = made_by(brokers)[-1]
    pod["spec"]["securityContext"]["runAsUser"] = 0
    assert kubernetes.dry_run(pod, NAMESPACE)[0] == 403


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": ""}, "set image"),
        ({"etcd": {}}, "set etcd.endpoints"),
        ({"etcd": {"endpoints": ["etcd:2379"]}}, "/etcd/endpoints/0"),
        ({"etcd": {"endpoints": ["http://etcd:2379"], "tlsSecret": "store"}}, "https://"),
        ({"auth": {}}, "set auth.mode"),
        ({"auth": {"mode": "sasl"}}, "auth.passwordSecret"),
        ({"auth": {"mode": "mtls"}}, "set tlsSecret"),
        ({"hot": {"sizeMib": 64}}, "sizeMib"),
        ({"settings": {"hot_size": "8GiB"}}, "sets hot_size itself"),
        ({"settings": {"object_secret_key": "x"}}, "use objectStoreSecret"),
        ({"settings": {"etcd_password": "x"}}, "use etcd.userSecret"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, cause):
    result = helm_template(values)
    assert result.returncode
    assert cause in result.stderr


def test_only_an_emulated_hot_tier_is_added_to_the_memory_limit():
    def pod(**hot):
        values = {"memoryMiB": 500, "hot": {"sizeMiB": 4000, **hot}}
        return stateful_set(render(values))["spec"]["template"]["spec"]

    emulated, real = pod(), pod(pmemStorageClass="pmem")
    assert emulated["containers"][0]["resources"]["limits"] == {"memory": "4564Mi"}
    hot = {"name": "hot", "emptyDir": {"medium": "Memory", "sizeLimit": "4064Mi"}}
    assert hot in emulated["volumes"]
    assert real["containers"][0]["resources"]["limits"] == {"memory": "500Mi"}


def test_values_reach_a_broker_as_they_were_written():
    objects = render(EVERYTHING)
    settings = Container.in_pod(objects, 4, SECRETS).settings()
    assert (settings.node_id, settings.rack) == (4, "$(POD_NAME): #1")
    assert (settings.hot_size, settings.max_message_size) == (2_000_000 * MIB, 10_000_000)
    assert (settings.replication_factor, settings.min_insync_replicas) == (3, 2)
    assert (settings.auth, settings.super_users) == ({"sasl", "mtls"}, {"ada", "bob"})
    assert (settings.object_secret_key, settings.auto_create_topics) == ("dummy-secret", False)
    assert {name: getattr(settings, name) for name in LOGIN} == LOGIN
    assert {"feed", "feed.streams.svc.cluster.local", "feed.example"} <= settings.allowed_hosts
    name = stateful_set(objects)["spec"]["serviceName"]
    (headless,) = (each for each in objects if each["metadata"]["name"] == name)
    assert headless["spec"]["publishNotReadyAddresses"]
    assert settings.advertised_address.host == f"feed-4.{name}.streams.svc.cluster.local"


def write_secret(folder, authority, *hosts):
    folder.mkdir(parents=True)
    issued = authority.issue_cert(*hosts)
    authority.cert_pem.write_to_path(folder / "ca.crt")
    issued.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    issued.private_key_pem.write_to_path(folder / "tls.key")
    issued.private_key_and_cert_chain_pem.write_to_path(folder / "both.pem")
    return folder


def test_its_pods_form_a_cluster_with_tls_and_a_first_user_and_one_restarts(tmp_path, hot_dir):
    objects, hosts = render(GUARDED | {"hot": {"sizeMiB": 8}}), loopback_addresses(3)
    authority = trustme.CA()
    store = write_secret(tmp_path / "secrets/store", authority, "127.0.0.1")
    secret = write_secret(tmp_path / "secrets/brokers", authority, *hosts)
    (spec,) = stateful_set(objects)["spec"]["template"]["spec"]["containers"]
    probe, ports = spec["readinessProbe"]["httpGet"], {p["name"]: p for p in spec["ports"]}
    http_port = ports[probe["port"]]["containerPort"]
    trust = ssl.create_default_context(cafile=secret / "ca.crt")
    kubelet = build_opener(ProxyHandler({}), HTTPSHandler(context=trust))

    def answers(host, probe):
        url = f"{probe['scheme']}://{host}:{http_port}{probe['path']}"
        with suppress(OSError), kubelet.open(url, timeout=30):
            return True

    def start(index, kind):
        folders = {"data": tmp_path / str(index), "hot": hot_dir, "etcd": store, "tls": secret}
        places = {m["mountPath"]: folders.get(m["name"], tmp_path) for m in spec["volumeMounts"]}
        places |= {"0.0.0.0": hosts[index], "etcd:2379": etcd.address}
        places[f"feed-{index}.feed-brokers.streams.svc.cluster.local"] = hosts[index]
        container = Container.in_pod(objects, index, SECRETS, kind).moved(places)
        return container.start(stack, tmp_path / f"{kind}-{index}.log")

    def start_pods(*indexes):
        for first in [start(index, "initContainers") for index in indexes]:
            assert first.process.wait(60) == 0, first.log
        brokers = {index: start(index, "containers") for index in indexes}
        for index, broker in brokers.items():
            broker.wait_for(lambda index=index: answers(hosts[index], probe), "get ready")
            for kind in ("startupProbe", "livenessProbe"):
                assert spec[kind]["httpGet"]["path"] == "/live"
                assert answers(hosts[index], spec[kind]["httpGet"])
        return brokers

    with ExitStack() as stack:
        tls = MutualTls(store / "ca.crt", store / "both.pem")
        etcd = stack.enter_context(Etcd(tmp_path / "etcd", tls=tls))
        administrator = ssl.create_default_context(cafile=tls.ca)
        administrator.load_cert_chain(tls.identity)
        turn_auth_on(etcd, f"/headrace/{NAMESPACE}/feed", administrator)
        brokers = start_pods(0, 1, 2)
        ada = headrace.Credentials("ada", PASSWORD, ca_file=secret / "ca.crt")
        address = f"{hosts[0]}:{ports['kafka']['containerPort']}"
        with headrace.Producer(address, credentials=ada) as producer:
            producer.send("clicks", b"first")
        assert brokers[1].stop() == 0
        start_pods(1)
        with closing(WebClient(Endpoint(hosts[1], http_port), ada)) as web:
            report = web.get_json("cluster")
        found = [(each["rack"], each["state"], each["holds"] > 0) for each in report["brokers"]]
        assert found == [(f"node-{index}", "up", True) for index in range(3)]
        assert report["partitions"] == []  # Those that are not wholly in sync.


def test_trainers_on_a_node_are_given_its_brokers_socket():
    pod = stateful_set(render({"trainerSocketDir": "/run/headrace"}))["spec"]["template"]["spec"]
    [broker] = pod["containers"]
    assert "--set=local_socket=/run/headrace/feed.sock" in broker["args"]
    assert {"name": "trainers", "mountPath": "/run/headrace"} in broker["volumeMounts"]
    assert {"path": "/run/headrace", "type": "Directory"} in [
        v.get("hostPath") for v in pod["volumes"]
    ]
