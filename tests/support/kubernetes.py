"""A real Kubernetes API server on loopback. It has no nodes, so it runs nothing."""

import json
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from headrace_bench.harness.etcd import Etcd
from headrace_bench.harness.process import ServerProcess, free_ports
from tests.support.commands import eventually


def require(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"{missing[0]} is not installed")


class ApiServer(ServerProcess):
    name = "kube-apiserver"

    def __init__(self, folder, etcd):
        key, tokens = folder / "key.pem", folder / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", key], check=True)
        tokens.write_text("dummy,admin,1,system:masters\n")
        (self._port,) = free_ports(1)
        flags = {
            "etcd-servers": etcd.url,
            "cert-dir": folder,
            "token-auth-file": tokens,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self._port,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            "service-account-issuer": "https://test.invalid",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.0.0.0/24",
            "disable-admission-plugins": "ServiceAccount",
            "authorization-mode": "RBAC",
        }
        self.url, self.ca = f"https://127.0.0.1:{self._port}", folder / "apiserver.crt"
        self.kubeconfig = folder / "kubeconfig"
        named = {
            "cluster": {"server": self.url, "certificate-authority": str(self.ca)},
            "user": {"token": "dummy"},
            "context": {"cluster": "test", "user": "test"},
        }
        config = {f"{kind}s": [{"name": "test", kind: each}] for kind, each in named.items()}
        self.kubeconfig.write_text(json.dumps(config | {"current-context": "test"}))
        command = [self.name, *(f"--{flag}={value}" for flag, value in flags.items())]
        super().__init__(command, folder / "apiserver.log")

    def ask(self, path, document=None):
        """Return the status, and the reason for a refusal. With a document it is a POST."""
        status, text = self.send("POST" if document else "GET", path, document)
        return status, text if status >= 400 else ""

    def send(self, method, path, document=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": "Bearer dummy", "Content-Type": f"application/{kind}"}
        body = document and json.dumps(document).encode()
        request = urllib.request.Request(f"{self.url}/{path}", body, headers, method=method)
        trust = ssl.create_default_context(cafile=self.ca)
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        try:
            with urllib.request.build_opener(*handlers).open(request, timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def is_ready(self):
        with suppress(OSError):
            return self.ask("readyz")[0] == 200

    def dry_run(self, document, namespace="default"):
        """Create it strictly, and keep nothing. A new kind or namespace is waited for."""
        version = document["apiVersion"]
        group = "api/v1" if version == "v1" else f"apis/{version}"
        scope = f"namespaces/{namespace}/" if namespace else ""
        path = f"{group}/{scope}{document['kind'].lower()}s?dryRun=All&fieldValidation=Strict"
        return eventually(lambda: (answer := self.ask(path, document))[0] != 404 and answer)


@contextmanager
def api_server(folder):
    require("etcd", "kube-apiserver", "openssl")
    with Etcd(folder / "etcd") as etcd:
        server = ApiServer(folder, etcd)
        try:
            server.wait_for(server.is_ready, "start")
            yield server
        finally:
            server.kill()
