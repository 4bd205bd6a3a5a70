"""Replaces a StatefulSet's outdated pods, stopping a broker only while every other one is ready.

The Helm chart runs this beside the brokers, since Kubernetes has no policy that fits them. With
`Parallel`, a rolling update deletes the next pod even while one with a lower ordinal is down. With
`OrderedReady`, no pod is created until those before it are ready, which never happens when brokers
wait for each other after an outage. So the chart uses `Parallel` with `OnDelete`, and this decides.

A running broker is stopped by eviction, so that the disruption budget also keeps a rollout and a
node drain from each taking a broker at the same moment. Nothing is remembered between steps.
"""

import asyncio
import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import aiohttp

from headrace.connection.credentials import verifying_context
from headrace_broker.errors import warn_seldom

log = logging.getLogger(__name__)

_STEP_S = 1.0
_TIMEOUT = aiohttp.ClientTimeout(total=30)
_TRY_LATER = (404, 409, 429)
"""HTTP statuses for a pod that is gone or has changed, or a disruption budget that is spent."""


class Pod(NamedTuple):
    """The parts of a broker pod's state that decide whether it may be replaced."""

    name: str
    resource_version: str
    is_outdated: bool
    is_running: bool
    is_ready: bool


def parse_pod(document: Mapping[str, Any], *, wanted_revision: str) -> Pod:
    metadata, status = document["metadata"], document["status"]
    is_staying = "deletionTimestamp" not in metadata
    conditions = {each["type"]: each["status"] for each in status.get("conditions", ())}
    containers = {each["name"]: each["state"] for each in status.get("containerStatuses", ())}
    revision = metadata["labels"]["controller-revision-hash"]
    return Pod(
        metadata["name"],
        metadata["resourceVersion"],
        is_outdated=is_staying and revision != wanted_revision,
        is_running="running" in containers.get("broker", ()),
        is_ready=is_staying and conditions.get("Ready") == "True",
    )


def to_replace(pods: Sequence[Pod], *, replicas: int) -> list[Pod]:
    """Return the pods that may be replaced now. `pods` are those that exist, by ordinal."""
    outdated = [pod for pod in reversed(pods) if pod.is_outdated]
    if stopped := [pod for pod in outdated if not pod.is_running]:
        return stopped  # This stops no broker, and lets an upgrade mend pods that cannot start.
    ready = sum(pod.is_ready for pod in pods)
    return [pod for pod in outdated if ready - pod.is_ready == replicas - 1][:1]


class Rollout:
    """A client of the Kubernetes API that updates the pods of one StatefulSet."""

    def __init__(self, session: aiohttp.ClientSession, account: Path, name: str) -> None:
        self._session = session
        self._account = account
        self._name = name
        self._namespace = f"namespaces/{(account / 'namespace').read_text().strip()}"

    async def step(self) -> None:
        """Read the StatefulSet and its pods, and replace the pods that `to_replace` allows."""
        brokers = await self._call(
            "GET", f"/apis/apps/v1/{self._namespace}/statefulsets/{self._name}"
        )
        if brokers is None:
            return
        status, replicas = brokers["status"], brokers["spec"]["replicas"]
        if status.get("observedGeneration") != brokers["metadata"]["generation"]:
            return  # The status still names an earlier revision.
        if status.get("updatedReplicas", 0) == status["replicas"]:
            return
        found = [await self._call("GET", self._path(f"{self._name}-{n}")) for n in range(replicas)]
        pods = [parse_pod(each, wanted_revision=status["updateRevision"]) for each in found if each]
        for pod in to_replace(pods, replicas=replicas):
            await self._replace(pod)

    async def _replace(self, pod: Pod) -> None:
        options = {"preconditions": {"resourceVersion": pod.resource_version}}
        if pod.is_running:
            kind = {"apiVersion": "policy/v1", "kind": "Eviction"}
            eviction = {**kind, "metadata": {"name": pod.name}, "deleteOptions": options}
            answer = await self._call("POST", f"{self._path(pod.name)}/eviction", eviction)
        else:
            answer = await self._call("DELETE", self._path(pod.name), options)
        if answer:
            log.info("replacing %s", pod.name)

    def _path(self, pod_name: str) -> str:
        return f"/api/v1/{self._namespace}/pods/{pod_name}"

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        token = (self._account / "token").read_text().strip()  # The kubelet rotates it.
        headers = {"Authorization": f"Bearer {token}"}
        async with self._session.request(method, path, json=body, headers=headers) as response:
            if response.status in _TRY_LATER:
                return None
            response.raise_for_status()
            return await response.json()


async def run(api_url: str, account: Path, name: str) -> NoReturn:
    """Keep the StatefulSet `name` up to date, for ever.

    `account` is the folder in which Kubernetes puts a service account's credentials.
    """
    connector = aiohttp.TCPConnector(ssl=verifying_context(account / "ca.crt"))
    async with aiohttp.ClientSession(api_url, connector=connector, timeout=_TIMEOUT) as session:
        rollout = Rollout(session, account, name)
        log.info("keeping the pods of %s up to date", name)
        while True:
            try:
                await rollout.step()
            except (aiohttp.ClientError, OSError) as error:
                warn_seldom(f"cannot use Kubernetes's API: {str(error) or 'no answer in time'}")
            await asyncio.sleep(_STEP_S)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    api_url, account, name = sys.argv[1:]
    asyncio.run(run(api_url, Path(account), name))
