"""Running Apache Kafka from its Maven artifacts, which are cached outside the checkout."""

import base64
import os
import shutil
import subprocess
import sys
import uuid
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, Self

from headrace.errors import Error
from headrace_bench.harness.process import ServerProcess, free_ports
from headrace_bench.harness.wire import WireConnection

VERSION = "4.4.0"
_LOG4J_VERSION = "2.25.5"
Artifacts = list[tuple[str, str, str]]
"""Maven's group, artifact and version. The first one's version is Kafka's."""
# Kafka's logging back end comes in its tarball, but not with its artifacts.
_LOGGING = [
    ("org.apache.logging.log4j", "log4j-slf4j-impl", _LOG4J_VERSION),
    ("org.apache.logging.log4j", "log4j-core", _LOG4J_VERSION),
    ("org.apache.logging.log4j", "log4j-1.2-api", _LOG4J_VERSION),
]
_KAFKA = [
    ("org.apache.kafka", "kafka_2.13", VERSION),
    ("org.apache.kafka", "kafka-tools", VERSION),
    ("org.apache.kafka", "kafka-streams", VERSION),
    *_LOGGING,
]
MIRROR_MAKER = [("org.apache.kafka", "connect-mirror", "4.3.2"), *_LOGGING]
# The heap and the collector's settings that Kafka's own start script gives a broker.
_JVM_FLAGS = [
    "-Xms1G",
    "-Xmx1G",
    "-server",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
]


class KafkaUnavailable(Error):
    """Apache Kafka cannot be run on this machine."""


def libraries(artifacts: Artifacts = _KAFKA) -> Path:
    """Return the folder of Kafka's jars, fetching them the first time."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "headrace"
    version = artifacts[0][2]
    folder = cache / f"kafka-{version}-{zlib.crc32(repr(artifacts).encode()):08x}"
    for program in ["java"] if folder.is_dir() else ["java", "mvn"]:
        if not shutil.which(program):
            raise KafkaUnavailable(f"Apache Kafka needs `{program}`; install Java 17 and Maven")
    if not folder.is_dir():
        print(f"Fetching Apache Kafka {version} into {folder} ...", file=sys.stderr)
        cache.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache) as draft:
            _fetch(Path(draft), artifacts).rename(folder)
    return folder


def _fetch(draft: Path, artifacts: Artifacts) -> Path:
    dependencies = "".join(
        f"<dependency><groupId>{group}</groupId><artifactId>{artifact}</artifactId>"
        f"<version>{version}</version></dependency>"
        for group, artifact, version in artifacts
    )
    (draft / "pom.xml").write_text(
        "<project><modelVersion>4.0.0</modelVersion><groupId>headrace</groupId>"
        "<artifactId>peer</artifactId><version>1</version>"
        f"<dependencies>{dependencies}</dependencies></project>"
    )
    command = ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=libs"]
    maven = subprocess.run(command, cwd=draft, capture_output=True, text=True)
    if maven.returncode:
        cause = (maven.stdout + maven.stderr).strip().partition("\n")[0]
        raise KafkaUnavailable(f"Maven cannot fetch Apache Kafka {artifacts[0][2]}: {cause}")
    return draft / "libs"


def java(main_class: str, *arguments: str | Path, artifacts: Artifacts = _KAFKA) -> list[str]:
    """Return the command that runs one of Kafka's programs."""
    return ["java", "-cp", str(libraries(artifacts) / "*"), main_class, *map(str, arguments)]


class QuorumNode(NamedTuple):
    """A node's identity in a KRaft cluster where every node is both a broker and a controller."""

    cluster_id: str
    node_id: int
    controller_ports: Sequence[int]
    """Every node's controller port, indexed by node id."""


class Kafka(ServerProcess):
    """A running Kafka node, both broker and controller. `settings` override its properties.

    To restart a stopped node on its data, pass the same `folder` and `ports`. With a `quorum_node`,
    the constructor returns only once a majority of the cluster has started. With a `tls_pem`, which
    holds a key and its certificate, the node also listens for TLS at `tls_address`.
    """

    name = "Kafka"

    def __init__(
        self,
        folder: Path,
        settings: dict[str, object] | None = None,
        ports: Sequence[int] = (),
        quorum_node: QuorumNode | None = None,
        tls_pem: Path | None = None,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        *spare_ports, tls_port = free_ports(3)
        self.port, controller_port = self.ports = ports or spare_ports
        self.address = f"127.0.0.1:{self.port}"
        listeners = f"PLAINTEXT://{self.address},CONTROLLER://127.0.0.1:{controller_port}"
        self.tls_address = f"127.0.0.1:{tls_port}"
        if tls_pem:
            listeners += f",SSL://{self.tls_address}"
            settings = {"ssl.keystore.type": "PEM", "ssl.keystore.location": tls_pem} | (
                settings or {}
            )
        quorum = {"controller.quorum.bootstrap.servers": f"127.0.0.1:{controller_port}"}
        if quorum_node:
            voters = (
                f"{id}@127.0.0.1:{port}" for id, port in enumerate(quorum_node.controller_ports)
            )
            quorum = {"controller.quorum.voters": ",".join(voters)}
        properties = {
            "node.id": quorum_node.node_id if quorum_node else 1,
            "process.roles": "broker,controller",
            "log.dirs": folder / "data",
            "listeners": listeners,
            "advertised.listeners": listeners,
            "controller.listener.names": "CONTROLLER",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL",
            **quorum,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
        } | (settings or {})
        path = folder / "server.properties"
        path.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        if not (folder / "data").exists():
            _format_storage(path, quorum_node)
        program, *rest = java("kafka.Kafka", path)
        super().__init__([program, *_JVM_FLAGS, *rest], folder / "kafka.log")
        self._wait_for_start(self._answers)

    def _answers(self) -> bool:
        try:
            with WireConnection(self.address) as connection:
                return bool(connection.metadata().brokers)
        except OSError:
            return False

    def __exit__(self, *exception: object) -> None:
        self.kill()  # The data is disposable, and a clean stop takes seconds.


class KafkaCluster:
    """A running KRaft cluster of nodes 0 to `size` - 1, all ready once the constructor returns."""

    def __init__(self, folder: Path, size: int, settings: dict[str, object]) -> None:
        self.brokers: dict[int, Kafka] = {}
        self._folder = folder
        self._settings = settings
        self._id = new_cluster_id()
        ports = free_ports(2 * size)
        self._ports, self._controller_ports = ports[:size], ports[size:]
        try:
            with ThreadPoolExecutor(size) as threads:
                list(threads.map(self.start, range(size)))
        except BaseException:
            self.__exit__()
            raise

    def start(self, node_id: int) -> None:
        """Start a node, or restart one that has exited."""
        ports = self._ports[node_id], self._controller_ports[node_id]
        quorum_node = QuorumNode(self._id, node_id, self._controller_ports)
        self.brokers[node_id] = Kafka(
            self._folder / str(node_id), self._settings, ports, quorum_node
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for broker in self.brokers.values():
            broker.kill()


def new_cluster_id() -> str:
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


def _format_storage(properties: Path, quorum_node: QuorumNode | None) -> None:
    cluster_id = quorum_node.cluster_id if quorum_node else new_cluster_id()
    arguments = ["format", f"--config={properties}", f"--cluster-id={cluster_id}"]
    arguments += [] if quorum_node else ["--standalone"]
    tool = subprocess.run(
        java("kafka.tools.StorageTool", *arguments), capture_output=True, text=True
    )
    if tool.returncode:
        cause = " ".join((tool.stderr or tool.stdout).split())[:300]
        raise KafkaUnavailable(f"Apache Kafka does not run ({cause}); it needs Java 17 or later")
