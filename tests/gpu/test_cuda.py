"""All that needs a real GPU. `make gpu-check` runs it."""

import json
import os
import sys
import time
from contextlib import suppress
from importlib.util import find_spec

import pytest

import headrace
from headrace.gpu.devices import NoGpu, discover
from headrace.gpu.packing import HEADROOM_BYTES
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


def test_later_epochs_take_no_more_gpu_memory(cuda, broker, topic):
    publish(broker, topic, numbered(400_000))
    stream = headrace.Stream(
        broker.address, topic, batch_size=200_000, format="torch", device="cuda"
    )
    cuda.empty_cache()
    before, taken = cuda.memory_reserved(), []
    for _ in range(40):
        assert len(list(stream)) == 2
        cuda.synchronize()
        taken.append(cuda.memory_reserved() - before)
    assert taken[-1] == taken[1]


def test_what_a_transform_computes_on_the_gpu_is_waited_for(torch, cuda, broker, topic):
    def transform(batch):
        ids = batch["id"].cuda()
        result = torch.zeros_like(ids)
        cuda._sleep(20_000_000)
        return result.add_(ids)

    publish(broker, topic, numbered(8000))
    options = {"format": "torch", "device": "cuda", "transform": transform, "transform_threads": 1}
    with cuda.stream(cuda.Stream()):
        stream = headrace.Stream(broker.address, topic, batch_size=1000, **options)
        seen = [ids.tolist() for ids in stream]
    assert seen == ids_of(headrace.Stream(broker.address, topic, batch_size=1000))


@pytest.mark.parametrize(("step_ms", "stall_ms", "fit"), [(0, 20, 16), (9, 11, 2), (30, 0, 1)])
def test_a_wait_stalls_only_once_the_gpu_is_idle(torch, cuda, tmp_path, step_ms, stall_ms, fit):
    def every_20_ms():
        for _ in range(50):
            time.sleep(0.02)
            yield b"batch"

    model = torch.ones(1, device="cuda")
    for _ in range(2):  # The first wakes the GPU.
        started = time.perf_counter()
        cuda._sleep(200_000_000)
        model.item()
        cycles_per_ms = 200_000_000 / (time.perf_counter() - started) / 1000
    with headrace.profile(tmp_path / "trace.json") as profile:
        for _ in profile.watch(every_20_ms()):
            cuda._sleep(int(step_ms * cycles_per_ms))
    cuda.synchronize()
    found = report(tmp_path / "trace.json")
    [row] = found["transfers"]
    assert (row["occurrences"], row["stall_ms"]) == (50, pytest.approx(stall_ms, abs=1.5))
    assert found["fit"]["trainers"] == fit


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


FOOTPRINT = """
import os, torch
from headrace.gpu.devices import discover
taken = lambda: sum(device.taken_bytes for device in discover(os.environ))
before = taken()
layers = [torch.nn.Conv1d(64, 64, 3), torch.nn.TransformerEncoderLayer(128, 4, batch_first=True)]
net = torch.nn.Sequential(*layers).cuda()
with torch.autocast("cuda"):
    net(torch.randn(32, 64, 130, device="cuda")).sum().backward()
torch.optim.AdamW(net.parameters()).step()
torch.cuda.synchronize()
print(taken() - before - torch.cuda.memory_reserved())
"""


def test_the_headroom_holds_what_a_trainer_takes_beyond_its_cap(tmp_path, tally):
    [output] = run_ranks(1, FOOTPRINT, folder=tmp_path)
    tally(**{"MiB beyond the cap": int(output) >> 20})
    assert 0 < int(output) <= HEADROOM_BYTES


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
