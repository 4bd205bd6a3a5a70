"""What the chart and the compose file would run, and running that without a container.

Each container is given a loopback address of its own, which stands for its names and for 0.0.0.0,
and a folder for each mount. All else is as the files have it, with the Dockerfile's variables.
"""

import json
import os
import random
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from headrace_bench.harness.process import ServerProcess
from headrace_broker.settings import load_settings
from tests.support.kubernetes import require

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/headrace"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE_VARIABLES = dict(re.findall(r"^ +(HEADRACE_\w+)=(\S+)", DOCKERFILE, re.MULTILINE))
NAMESPACE = "streams"
LEAST = {
    "image": "headrace:test",
    "etcd": {"endpoints": ["http://etcd:2379"]},
    "auth": {"allowUnauthenticated": True},
}


def helm_template(values, release="feed"):
    require("helm")
    command = ["helm", "template", release, CHART, f"--namespace={NAMESPACE}", "--values=-"]
    alone = os.environ | {"KUBECONFIG": os.devnull}
    text = json.dumps(LEAST | values)
    return subprocess.run(command, input=text, capture_output=True, text=True, env=alone)


def render(values, release="feed"):
    result = helm_template(values, release)
    assert result.returncode == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))


def stateful_set(objects):
    return next(each for each in objects if each["kind"] == "StatefulSet")


def loopback_addresses(count):
    network = f"127.{random.randrange(1, 255)}.{random.randrange(256)}"
    return [f"{network}.{number + 1}" for number in range(count)]


@dataclass(frozen=True)
class Container:
    command: list[str]
    variables: dict[str, str]

    @classmethod
    def in_pod(cls, objects, index, secrets, kind="containers"):
        """As the kubelet would expand it."""
        brokers = stateful_set(objects)
        (spec,) = brokers["spec"]["template"]["spec"][kind]
        fields = {
            "metadata.name": f"{brokers['metadata']['name']}-{index}",
            "metadata.labels['apps.kubernetes.io/pod-index']": str(index),
            "spec.nodeName": f"node-{index}",
        }
        variables = dict(IMAGE_VARIABLES)

        def expand(text):
            pattern = r"\$\$|\$\((\w+)\)"
            return re.sub(pattern, lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)

        for each in spec["env"]:
            match each.get("valueFrom"):
                case {"fieldRef": {"fieldPath": path}}:
                    variables[each["name"]] = fields[path]
                case {"secretKeyRef": {"name": name, "key": key}}:
                    variables[each["name"]] = secrets[name][key]
                case None:
                    variables[each["name"]] = expand(each["value"])
        command = [*spec.get("command", ["headrace"]), *spec.get("args", ())]
        return cls(list(map(expand, command)), variables)

    def settings(self):
        assert self.command[:2] == ["headrace", "serve"]
        flags = dict(each.removeprefix("--set=").split("=", 1) for each in self.command[2:])
        return load_settings(flags, self.variables, None)

    def moved(self, places):
        pattern = "|".join(rf"(?<![\w.-]){re.escape(old)}(?![\w.-])" for old in places)

        def move(text):
            return re.sub(pattern, lambda found: str(places[found[0]]), text)

        variables = {name: move(value) for name, value in self.variables.items()}
        return replace(self, command=list(map(move, self.command)), variables=variables)

    def start(self, stack, log_path):
        path = f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}"
        variables = (f"{name}={value}" for name, value in self.variables.items())
        process = ServerProcess(["env", path, *variables, *self.command], log_path)
        process.name = self.command[0]
        stack.callback(process.kill)
        return process
