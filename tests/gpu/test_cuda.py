"""All that needs a real GPU. `make gpu-check` runs it."""

import json
import os
import sys
from contextlib import suppress
from importlib.util import find_spec

import pytest

import headrace
from headrace.gpu.devices import NoGpu, discover
from tests.support.commands import headrace_command, succeeds
from tests.support.profiles import report, rows_of, run_ranks
from tests.support.tables import ids_of, numbered, publish

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def cuda(torch):
    if not torch.cuda.is_available():
        with suppress(NoGpu):
            pytest.fail(f"this PyTorch cannot use {discover(os.environ)[0].name}")
        pytest.skip("there is no GPU")
    return torch.cuda


def test_batches_reach_the_gpu_intact_and_their_copies_are_recorded(cuda, broker, topic, tmp_path):
    publish(broker, topic, numbered(1_000_000))
    options = {"batch_size": 10_000, "shuffle": True}
    seen = []
    with headrace.profile(tmp_path / "trace.json"):
        for batch in headrace.Stream(
            broker.address, topic, format="torch", device="cuda", **options
        ):
            cuda._sleep(2_000_000)  # So that the host runs ahead, and would reuse memory too soon.
            seen.append(batch["id"].clone())
        cuda.synchronize()
    expected = ids_of(headrace.Stream(broker.address, topic, **options))
    assert [ids.tolist() for ids in seen] == expected
    row = rows_of(tmp_path / "trace.json")["host-to-device copy"]
    assert (row["occurrences"], row["size_bytes"]) == (100, 160_000)
    assert report(tmp_path / "trace.json")["ranks"][0]["device"] == cuda.get_device_name()


NCCL = """
import copy, os, torch, torch.distributed as dist, headrace
from torch.nn.parallel import DistributedDataParallel as DDP
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", os.environ["MEETING"], rank=rank, world_size=world_size)
net = torch.nn.Linear(1000, 1000).cuda()
plain, timed = DDP(copy.deepcopy(net)), DDP(net)
with headrace.profile("trace.json") as profile:
    profile.attach(timed)
    for _ in range(10):
        x = torch.randn(8, 1000, device="cuda")
        plain(x).sum().backward()
        torch.cuda._sleep(100_000_000 if rank == 1 else 0)  # Late on the GPU, but not on the host.
        timed(x).sum().backward()
    torch.cuda.synchronize()
assert torch.equal(plain.module.weight.grad, timed.module.weight.grad)
dist.destroy_process_group()
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_nccl_is_timed_on_the_gpu(cuda, tmp_path, ranks):
    if cuda.device_count() < ranks:
        pytest.skip("there is only one GPU")
    run_ranks(ranks, NCCL, folder=tmp_path)
    found = report(tmp_path / "trace.json")
    assert found["transfers"][0]["occurrences"] == 10 * ranks
    assert found["diagnosis"]["straggler_rank"] == (1 if ranks == 2 else None)


ALLOCATE = {
    "torch": "torch.zeros(size, dtype=torch.float32, device='cuda').sum().item()",
    "tensorflow": "with tensorflow.device('GPU:0'): tensorflow.random.uniform([size])[0].numpy()",
    "jax": "jax.numpy.ones(size, device=jax.devices('gpu')[0]).block_until_ready()",
}


@pytest.mark.parametrize("framework", ALLOCATE)
def test_a_trainer_that_passes_its_cap_fails_alone(jobs_file, framework):
    if not find_spec(framework):
        pytest.skip(f"{framework} is not installed")

    def job(name, mib):
        script = f"import headrace, {framework}\nheadrace.limit_gpu_memory()\n"
        script += f"size = {mib} << 18\n{ALLOCATE[framework]}"
        return {"name": name, "command": [sys.executable, "-c", script], "gpu_memory": "1GiB"}

    file = jobs_file(job("modest", 256), job("greedy", 1536))
    placed = json.loads(succeeds("share", "plan", file, "--json"))["placed"]
    assert all(each["device"].startswith(("GPU-", "MIG-")) for each in placed)
    log = headrace_command("share", "run", file).stderr
    assert "modest ended with code 0" in log
    assert log.endswith("failed: greedy (1)\n")
    assert "memory" in log.lower().partition("[greedy]")[2]
