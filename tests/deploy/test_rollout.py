"""Upgrades by real Helm, under Kubernetes's own controllers. The test acts as the kubelets."""

import json
import subprocess
import sys
from contextlib import ExitStack

import pytest

from headrace_bench.harness.process import ServerProcess
from headrace_broker.app.rollout import Pod, to_replace
from tests.deploy.containers import CHART, LEAST
from tests.support.commands import eventually
from tests.support.kubernetes import api_server, require

PODS = "api/v1/namespaces/default/pods"
APPS = "apis/apps/v1/namespaces/default"
STATES = {"ready": {"running": {}}, "unready": {"running": {}}, "crashed": {"waiting": {}}}


class Release:
    def __init__(self, server, folder):
        self.server, self.folder = server, folder

    def call(self, method, path, document=None):
        status, text = self.server.send(method, path, document)
        assert status < 400, text
        return json.loads(text)

    def upgrade(self, image):
        command = ["helm", "upgrade", "--install", "feed", CHART, "--values=-"]
        command += [f"--kubeconfig={self.server.kubeconfig}"]
        values = json.dumps(LEAST | {"image": image})
        subprocess.run(command, input=values, text=True, check=True)

    def images(self):
        return [pod["spec"]["containers"][0]["image"] for pod in self.call("GET", PODS)["items"]]

    def wait_for(self, *images):
        eventually(lambda: self.images() == list(images))

    def report(self, state, *ordinals):
        broker = {"name": "broker", "state": STATES[state], "image": "any", "imageID": "any"}
        ready = {"type": "Ready", "status": str(state == "ready")}
        status = {"phase": "Running", "conditions": [ready], "containerStatuses": [broker]}
        broker["state"] = {"running": None, "waiting": None} | broker["state"]
        for ordinal in ordinals:
            self.call("PATCH", f"{PODS}/feed-{ordinal}/status", {"status": status})

    def rollout_command(self):
        """The chart's own, with its service account's rights."""
        pod = self.call("GET", f"{APPS}/deployments/feed-rollout")["spec"]["template"]["spec"]
        path = f"api/v1/namespaces/default/serviceaccounts/{pod['serviceAccountName']}/token"
        token = self.call("POST", path, {"spec": {}})["status"]["token"]
        files = {"token": token, "namespace": "default", "ca.crt": self.server.ca.read_text()}
        for name, text in files.items():
            (self.folder / name).write_text(text)
        places = {
            "python": sys.executable,
            "https://kubernetes.default.svc": self.server.url,
            "/var/run/secrets/kubernetes.io/serviceaccount": str(self.folder),
        }
        [container] = pod["containers"]
        return [places.get(word, word) for word in container["command"] + container["args"]]


@pytest.fixture
def release(tmp_path):
    require("helm", "kube-controller-manager")
    with ExitStack() as stack:
        release = Release(server := stack.enter_context(api_server(tmp_path)), tmp_path)
        flags = ["--controllers=statefulset,disruption", "--leader-elect=false", "--secure-port=0"]
        command = ["kube-controller-manager", f"--kubeconfig={server.kubeconfig}", *flags]
        stack.callback(ServerProcess(command, tmp_path / "controllers.log").kill)
        release.upgrade("v1")
        stack.callback(ServerProcess(release.rollout_command(), tmp_path / "rollout.log").kill)
        yield release


def test_an_upgrade_stops_no_broker_while_another_is_down(release):
    release.wait_for("v1", "v1", "v1")  # From cold, all start although none is ready.
    release.report("ready", 1, 2)
    release.report("unready", 0)
    release.upgrade("v2")
    release.wait_for("v2", "v1", "v1")
    release.report("crashed", 0)
    release.upgrade("v3")
    release.wait_for("v3", "v1", "v1")
    release.report("ready", 0)
    release.wait_for("v3", "v1", "v3")
    release.report("crashed", 1, 2)  # An upgrade can mend several that do not start.
    release.upgrade("v4")
    release.wait_for("v3", "v4", "v4")
    release.report("ready", 1, 2)
    release.wait_for("v4", "v4", "v4")


@pytest.mark.parametrize(
    ("states", "replaced"),
    [
        ("old old old", [2]),
        ("old old new", [1]),
        ("old old new-unready", []),
        ("new-unready old old", []),
        ("missing old old", []),
        ("old-unready old old", [0]),
        ("old-unready old-unready old", []),
        ("old-stopped old-stopped old", [1, 0]),
    ],
)
def test_a_running_broker_is_replaced_only_while_all_others_are_ready(states, replaced):
    pods = [
        Pod(ordinal, "1", "old" in state, "stopped" not in state, is_ready="-" not in state)
        for ordinal, state in enumerate(states.split())
        if state != "missing"
    ]
    assert [pod.name for pod in to_replace(pods, replicas=3)] == replaced
