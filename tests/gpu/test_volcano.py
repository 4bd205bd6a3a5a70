import os
from pathlib import Path

import pytest
import yaml

from tests.support.commands import fails, succeeds
from tests.support.kubernetes import api_server

JOBS = [
    {"name": "clicks", "command": "python train.py --lr 0.1", "gpu_memory": "4GiB"},
    {
        "name": "Sweep_1",
        "command": ["a: b", "$(X) $$ $5", "no"],
        "gpu_memory": "1GB",
        "priority": -1,
    },
    {"name": "sweep 1", "command": "x", "gpu_memory": "1GiB", "priority": 5, "image": "mine:1"},
    {"name": "é" * 80, "command": "x", "gpu_memory": "1GiB"},
]


@pytest.fixture
def objects(jobs_file):
    text = succeeds("share", "volcano", jobs_file(*JOBS), "--image", "ours:2")
    return list(yaml.safe_load_all(text))


def container(job):
    return job["spec"]["tasks"][0]["template"]["spec"]["containers"][0]


def test_each_job_requests_its_memory_in_a_queue_for_its_priority(objects):
    queues = {o["metadata"]["name"]: o["spec"] for o in objects if o["kind"] == "Queue"}
    jobs = [each for each in objects if each["kind"] == "Job"]
    assert len({job["metadata"]["name"] for job in jobs}) == len(JOBS)
    assert [queues[job["spec"]["queue"]]["priority"] for job in jobs] == [1000, 999, 1005, 1000]
    assert [spec["reclaimable"] for spec in queues.values()] == [True, False, False]
    assert [container(job)["image"] for job in jobs[1:3]] == ["ours:2", "mine:1"]
    assert container(jobs[0])["resources"]["limits"] == {
        "volcano.sh/vgpu-number": 1,
        "volcano.sh/vgpu-memory": 4096 + 512,
    }
    assert container(jobs[1])["command"] == ["a: b", "$$(X) $$$ $5", "no"]


def test_each_pod_has_shared_memory_for_its_workers(objects):
    for job in objects[-len(JOBS) :]:
        [volume] = job["spec"]["tasks"][0]["template"]["spec"]["volumes"]
        assert volume["emptyDir"] == {"medium": "Memory"}
        assert container(job)["volumeMounts"] == [{"name": volume["name"], "mountPath": "/dev/shm"}]


def test_the_plugins_memory_factor_rounds_up(jobs_file, tmp_path):
    succeeds("share", "volcano", jobs_file(JOBS[0]), "--memory-factor", 10, "-o", tmp_path / "o")
    _, job = yaml.safe_load_all((tmp_path / "o").read_text())
    assert container(job)["resources"]["limits"]["volcano.sh/vgpu-memory"] == 461


def test_a_name_that_kubernetes_would_refuse_is_refused(jobs_file):
    assert "'my-team'" in fails("share", "volcano", jobs_file(JOBS[0]), "--namespace", "My Team")


@pytest.fixture
def kubernetes(tmp_path):
    """A real API server with Volcano's CRDs."""
    if not (crds := os.environ.get("VOLCANO_CRDS")):
        pytest.skip("VOLCANO_CRDS does not name a folder of Volcano's CRDs")
    with api_server(tmp_path) as server:
        for name in ("batch.volcano.sh_jobs.yaml", "scheduling.volcano.sh_queues.yaml"):
            definition = yaml.safe_load(Path(crds, name).read_text())
            path = "apis/apiextensions.k8s.io/v1/customresourcedefinitions"
            assert server.ask(path, definition) == (201, "")
        yield server


@pytest.mark.volcano
def test_a_real_api_server_accepts_every_object_and_the_pods_they_make(objects, kubernetes):
    def check(each):
        return kubernetes.dry_run(each, None if each["kind"] == "Queue" else "default")

    for each in objects:
        assert check(each) == (201, "")
        for task in each["spec"].get("tasks", ()):
            name = f"{each['metadata']['name']}-{task['name']}-0"
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}}
            assert check(pod | task["template"]) == (201, "")
    objects[-1]["spec"]["minAvailible"] = 1
    assert "minAvailible" in check(objects[-1])[1]
