"""All-reduces, on real gloo ranks."""

from types import SimpleNamespace

import pytest

import headrace
from headrace.profiling.all_reduce import GradientBucket, settle
from headrace.profiling.clocks import CudaClock
from tests.support.profiles import report, rows_of, run_ranks
from tests.support.tables import numbered, publish

PRELUDE = """
import copy, os, sys, time, torch, torch.distributed as dist, headrace
from torch.nn.parallel import DistributedDataParallel as DDP
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", os.environ["MEETING"], rank=rank, world_size=world_size)
"""
END = "\ndist.barrier(); dist.destroy_process_group()"

UNCHANGED = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
net = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(3)))
plain, timed, halved, timed_halved = models = [
    DDP(copy.deepcopy(net), bucket_cap_mb=1) for _ in range(4)
]
halved.register_comm_hook(None, fp16_compress_hook)

def step():
    x = torch.randn(4, 600)
    for model in models:
        model.zero_grad()
        with model.no_sync():
            model(x).sum().backward()
        model(x).square().sum().backward()
    for ours, theirs in ((timed, plain), (timed_halved, halved)):
        for a, b in zip(ours.parameters(), theirs.parameters()):
            assert torch.equal(a.grad, b.grad)

with headrace.profile("first.json") as profile:
    profile.attach(timed)
    profile.attach(timed_halved)
    timed_halved.register_comm_hook(None, fp16_compress_hook)
    try:
        profile.attach(halved)
    except headrace.InvalidArgument as error:
        print(error)
    step()
step()
with headrace.profile(f"second-{rank}.json") as profile:
    profile.attach(timed)
    step()
copy.deepcopy(timed)
"""


@pytest.mark.usefixtures("torch")
def test_gradients_are_unchanged_to_the_bit_and_every_bucket_is_recorded(tmp_path):
    outputs = run_ranks(3, PRELUDE + UNCHANGED + END, folder=tmp_path)
    assert all("after attaching" in output for output in outputs)
    row = rows_of(*tmp_path.glob("second-*.json"))["all-reduce"]
    ranks, models, layers = 3, 2, 3
    assert row["occurrences"] > ranks * models
    assert row["occurrences"] * row["size_bytes"] == ranks * models * layers * 601 * 600 * 4


TRAINER = """
late = rank == 1 and sys.argv[3].removesuffix(" with buffers")
def transform(batch):
    time.sleep(0.1 if late == "data" else 0)
    return batch
stream = headrace.Stream(
    *sys.argv[1:3], batch_size=10, format="torch", transform=transform, transform_threads=1
)
net = torch.nn.Linear(1, 1)
if "buffers" in sys.argv[3]:
    net.register_buffer("mean", torch.zeros(1))
model = DDP(net)
if sys.argv[3] == "link":
    def slowly(_, bucket):
        arrived = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
        return arrived.then(lambda future: time.sleep(0.1) or future.value()[0])
    next(iter(stream))  # The variable attaches here, and a later hook must still be taken.
    model.register_comm_hook(None, slowly)
for batch in stream:
    time.sleep(0.1 if late == "compute" else 0)
    model(batch["half"][:1, None].float())[0, 0].backward()
"""


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize(
    ("ranks", "planted", "advice"),
    [
        (3, "compute", "data in time"),
        (2, "data", "transform"),
        (2, "compute with buffers", "data in time"),
    ],
)
def test_a_straggler_is_named_with_no_change_to_the_code(
    broker, topic, tmp_path, ranks, planted, advice
):
    publish(broker, topic, numbered(200 * ranks))
    script, env = PRELUDE + TRAINER + END, {"HEADRACE_PROFILE": "trace.json"}
    run_ranks(ranks, script, broker.address, topic, planted, folder=tmp_path, env=env)
    found = report(tmp_path / "trace.json")
    kinds = ["all-reduce", "stream fetch", *["buffer broadcast"] * ("buffers" in planted)]
    counts = {row["name"]: row["occurrences"] for row in found["transfers"]}
    assert counts == dict.fromkeys(kinds, 20 * ranks)
    diagnosis = found["diagnosis"]
    assert (diagnosis["cause"], diagnosis["straggler_rank"]) == ("straggler", 1)
    assert "rank 1" in diagnosis["summary"]
    assert advice in diagnosis["advice"]


@pytest.mark.usefixtures("torch")
def test_a_slow_exchange_is_bandwidth_and_no_ranks_fault(broker, topic, tmp_path):
    publish(broker, topic, numbered(300))
    script, env = PRELUDE + TRAINER + END, {"HEADRACE_PROFILE": "traces/"}
    run_ranks(2, script, broker.address, topic, "link", folder=tmp_path, env=env)
    diagnosis = report(tmp_path / "traces")["diagnosis"]
    assert diagnosis["cause"] == "bandwidth"
    assert "gradients" in diagnosis["summary"]
    assert "every rank's" in report(tmp_path / "traces/rank-0.json")["diagnosis"]["advice"]


def test_only_ddp_can_be_attached(torch, tmp_path):
    with pytest.raises(headrace.InvalidArgument, match="DistributedDataParallel"):
        headrace.profile(tmp_path / "trace.json").attach(torch.nn.Linear(1, 1))


def test_on_a_simulated_gpu_times_come_from_events_and_nothing_waits_for_them():
    device = SimpleNamespace(now_ms=0)

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            self.at_ms = device.now_ms if stream == "idle" else stream

        def query(self):
            return self.at_ms <= device.now_ms

        def synchronize(self):
            assert self.query()

        def elapsed_time(self, other):
            return other.at_ms - self.at_ms

    # Two buckets, launched at 1 and 5 ms, that arrive at 3 and 12 ms.
    queued = iter([1, 1, 3, 5, 5, 12])
    cuda = SimpleNamespace(
        Event=Event, Stream=lambda *_, **__: "idle", current_stream=lambda _: next(queued)
    )
    clock = CudaClock(cuda, None)
    buckets = [GradientBucket(100, *(clock.stamp() for _ in range(3))) for _ in range(2)]
    device.now_ms = 11
    assert settle(clock, buckets, 1) is None
    device.now_ms = 20
    times = [(t.stall_ns / 1e6, t.slack_ns / 1e6) for t in settle(clock, buckets, 1)]
    assert times == [(0, 4), (7, 0)]
