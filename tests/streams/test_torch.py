import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

import psutil
import pytest

import headrace
from headrace_bench.brokers.process import free_ports
from tests.support.commands import eventually
from tests.support.tables import ids_of, numbered, publish

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"


@pytest.fixture
def open_stream(torch, broker, topic):
    publish(broker, topic, numbered(1000), block_size="2KiB")
    usual = {"batch_size": 32, "format": "torch", "shuffle": True, "shuffle_memory": "4KiB"}
    return lambda **options: headrace.Stream(broker.address, topic, **usual | options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
def test_a_dataloader_gives_the_same_batches_as_the_bare_stream(torch, open_stream, options):
    bare, stream = open_stream(), open_stream()
    running = iter(stream)
    next(running)  # Its threads are alive when the workers fork.
    loader = torch.utils.data.DataLoader(stream, batch_size=None, **options)
    assert len(loader) == 32
    for epoch in range(2):
        bare.set_epoch(epoch)
        stream.set_epoch(epoch)
        assert ids_of(loader) == ids_of(bare)


def test_workers_go_on_from_a_state_that_was_loaded_before_they_started(torch, open_stream):
    bare, stream = open_stream(), open_stream()
    list(islice(bare, 5))
    stream.load_state_dict(bare.state_dict())
    assert (
        ids_of(torch.utils.data.DataLoader(stream, batch_size=None, num_workers=2))
        == ids_of(bare)[5:]
    )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("taken", [1, 8])
def test_a_stateful_dataloader_resumes(open_stream, workers, taken):
    module = pytest.importorskip(
        "torchdata.stateful_dataloader", reason="torchdata is not installed"
    )
    first, second = (
        module.StatefulDataLoader(open_stream(), batch_size=None, num_workers=workers) for _ in "12"
    )
    before = ids_of(islice(first, taken))
    second.load_state_dict(first.state_dict())
    expected = ids_of(open_stream())
    assert before + ids_of(second) == expected
    assert ids_of(second) == expected


@pytest.mark.parametrize("shuffle", [False, True])
def test_changing_a_tensor_in_place_changes_no_other_batch(open_stream, shuffle):
    stream = open_stream(shuffle=shuffle)
    for _ in range(3):
        seen = []
        for batch in stream:
            seen += batch["id"].tolist()
            batch["id"].zero_()
        assert sorted(seen) == list(range(1000))


def test_batches_are_moved_to_the_device_after_the_transform(torch, open_stream):
    stream = open_stream(
        device="meta", transform=lambda batch: (batch["id"], [batch["half"], "text"])
    )
    ids, (halves, text) = next(iter(stream))
    assert (ids.device.type, halves.device.type, text) == ("meta", "meta", "text")
    with pytest.raises(headrace.InvalidArgument, match="cannot use device"):
        open_stream(device="cuda:99")


@pytest.mark.usefixtures("torch")
def test_the_example_is_killed_on_two_ranks_and_resumes_on_three(broker, topic, tmp_path):
    rows = 40_000
    publish(broker, topic, numbered(rows), block_size="16KiB")
    checkpoint = tmp_path / "checkpoint.pt"

    def launch(ranks):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}", EXAMPLE]
        command += [
            topic,
            "--broker",
            broker.address,
            "--features",
            "half",
            "--target",
            "id",
            "--epochs=1",
        ]
        command += [
            "--batch-size=16",
            f"--checkpoint={checkpoint}",
            f"--audit={tmp_path / str(ranks)}",
        ]
        return subprocess.Popen(command, stderr=subprocess.DEVNULL)

    def targets(ranks, steps=None):
        files = [tmp_path / str(ranks) / f"{rank}.jsonl" for rank in range(ranks)]
        return [
            id
            for file in files
            for line in file.read_text().splitlines()[:steps]
            for id in json.loads(line)
        ]

    with launch(2) as job:
        try:
            eventually(lambda: checkpoint.exists() or job.poll() is not None, timeout_s=120)
        finally:
            workers = psutil.Process(job.pid).children(recursive=True)
            for process in (job, *workers):
                process.kill()
            eventually(lambda: all(not w.is_running() or w.status() == "zombie" for w in workers))
    done = targets(2, steps=sys.modules["torch"].load(checkpoint)["step"])
    assert 0 < len(done) < rows
    publish(broker, topic, numbered(100, rows))  # Not part of the snapshot in the checkpoint.
    with launch(3) as job:
        assert job.wait() == 0
    assert sorted(done + targets(3)) == list(range(rows))


def test_a_loaded_state_is_for_one_loop_of_workers(torch, open_stream):
    bare, stream = open_stream(), open_stream()
    list(islice(bare, 5))
    stream.load_state_dict(bare.state_dict())
    loader = torch.utils.data.DataLoader(stream, batch_size=None, num_workers=2)
    assert [len(ids_of(loader)) for _ in range(2)] == [27, 32]


def test_what_workers_cannot_do_right_is_refused(torch, open_stream):
    loader = torch.utils.data.DataLoader(
        open_stream(follow=True, idle_timeout="50ms"), None, num_workers=2
    )
    assert len(ids_of(loader)) == 32
    with pytest.raises(headrace.InvalidArgument, match="persistent_workers=True"):
        ids_of(loader)

    stream = open_stream()
    loader = torch.utils.data.DataLoader(stream, None, num_workers=2, persistent_workers=True)
    ids_of(loader)
    stream.load_state_dict(stream.state_dict())
    with pytest.raises(headrace.InvalidArgument, match="before the first loop"):
        ids_of(loader)

    module = pytest.importorskip(
        "torchdata.stateful_dataloader", reason="torchdata is not installed"
    )
    first, second = (
        module.StatefulDataLoader(open_stream(batch_size=size), None, num_workers=2)
        for size in (32, 16)
    )
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(headrace.InvalidArgument, match="the same world_size, batch_size"):
        ids_of(second)
