import builtins
import json
import subprocess
import sys
import threading
from functools import partial
from itertools import islice
from pathlib import Path

import psutil
import pytest

import headrace
from headrace_bench.harness.process import free_ports
from tests.support.commands import eventually
from tests.support.ranks import run_ranks
from tests.support.tables import ids_of, numbered, publish

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_ddp.py"


@pytest.fixture
def open_stream(torch, broker, topic):
    publish(broker, topic, numbered(1000), block_size="2KiB")
    usual = {"batch_size": 32, "format": "torch", "shuffle": True, "shuffle_memory": "4KiB"}
    return lambda **options: headrace.Stream(broker.address, topic, **usual | options)


def epoch_of(open_stream, epoch):
    with open_stream() as stream:
        stream.set_epoch(epoch)
        return ids_of(stream)


@pytest.fixture
def stateful():
    reason = "torchdata is not installed"
    return pytest.importorskip("torchdata.stateful_dataloader", reason=reason).StatefulDataLoader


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
    for _ in range(2):
        assert ids_of(islice(loader, 3)) == ids_of(islice(bare, 3))  # It is not finished.
        assert ids_of(islice(loader, 32)) == ids_of(bare)
    for epoch in (1, 0):
        bare.set_epoch(epoch)
        stream.set_epoch(epoch)
        assert ids_of(loader) == ids_of(bare)
    assert ids_of(loader) == epoch_of(open_stream, 0)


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
def test_a_stateful_dataloader_resumes(open_stream, stateful, workers, taken):
    first, second = (stateful(open_stream(), batch_size=None, num_workers=workers) for _ in "12")
    before = ids_of(islice(first, taken))
    second.load_state_dict(first.state_dict())
    expected = ids_of(open_stream())
    assert before + ids_of(second) == expected
    assert ids_of(second) == epoch_of(open_stream, 1)


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("is_chosen", [False, True], ids=["automatic", "set_epoch"])
def test_a_stateful_dataloader_goes_on_to_the_epoch_after_a_finished_one(
    open_stream, stateful, options, is_chosen
):
    first, second = (stateful(open_stream(), batch_size=None, **options) for _ in "12")
    if is_chosen:
        first.dataset.set_epoch(0)
    ids_of(first)
    second.load_state_dict(first.state_dict())
    assert second.dataset.epoch == 1
    for epoch in (1, 2):
        if is_chosen:
            second.dataset.set_epoch(epoch)
        assert ids_of(second) == epoch_of(open_stream, epoch)


def test_a_state_that_would_repeat_what_workers_delivered_is_refused(torch, open_stream):
    stream = open_stream()
    ids_of(islice(torch.utils.data.DataLoader(stream, None, num_workers=2), 10))
    with pytest.raises(headrace.InvalidArgument, match="StatefulDataLoader"):
        stream.state_dict()
    stream.set_epoch(1)
    assert stream.state_dict()["position"]["epoch"] == 1


def test_workers_agree_on_the_epoch_of_a_loop_that_is_over_before_one_has_started(
    torch, open_stream
):
    def start_late(worker):
        if worker == 0:  # The other has the last step.
            eventually(lambda: stream._workers.shared.next_epoch == 1)

    stream = open_stream(batch_size=500)
    loader = torch.utils.data.DataLoader(stream, None, num_workers=2, worker_init_fn=start_late)
    assert ids_of(loader) == ids_of(open_stream(batch_size=500))


def test_a_transforms_generator_depends_on_the_seed_epoch_rank_and_step_alone(torch, open_stream):
    def draw(_):
        numbers = headrace.transform_rng().random(), headrace.transform_rng().random()
        return (*numbers, torch.rand(1, generator=headrace.transform_rng("torch")).item())

    def draws(epoch=0, workers=0, skip=0, **options):
        usual = {"transform": draw, "snapshot": "run", "world_size": 2, "rank": 0}
        with open_stream(**usual | options) as stream:
            stream.set_epoch(epoch)
            list(islice(stream, skip))
            stream.load_state_dict(stream.state_dict())
            return list(map(tuple, torch.utils.data.DataLoader(stream, None, num_workers=workers)))

    first = draws(transform_threads=1)
    assert draws(transform_threads=8) == draws(workers=2) == first
    assert draws(skip=5) == first[5:]
    all_draws = [*first, *draws(epoch=1), *draws(rank=1), *draws(seed=1)]
    assert len({number for each in all_draws for number in each}) == 3 * len(all_draws)
    with pytest.raises(headrace.InvalidArgument, match="in a stream's transform"):
        headrace.transform_rng()


def test_a_transform_runs_on_the_trainers_gpu(torch, open_stream, monkeypatch):
    """CUDA is simulated: its current device belongs to a thread, and starts at 0."""
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", partial(setattr, current, "index"))
    torch.cuda.set_device(3)
    assert set(open_stream(transform=lambda _: torch.cuda.current_device())) == {3}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("format", ["torch", "numpy"])
def test_changing_a_tensor_in_place_changes_no_other_batch(torch, open_stream, shuffle, format):
    stream = open_stream(shuffle=shuffle, format=format)
    for _ in range(3):
        seen = []
        for batch in stream if format == "torch" else torch.utils.data.DataLoader(stream, None):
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


def test_what_workers_cannot_do_right_is_refused(torch, open_stream, stateful):
    loader = torch.utils.data.DataLoader(
        open_stream(follow=True, idle_timeout="50ms"), None, num_workers=2
    )
    assert len(ids_of(loader)) == 32
    with pytest.raises(headrace.InvalidArgument, match="persistent_workers=True"):
        ids_of(loader)

    stream = open_stream()
    loader = torch.utils.data.DataLoader(stream, None, num_workers=2, persistent_workers=True)
    ids_of(loader)
    stream.load_state_dict(open_stream().state_dict())
    with pytest.raises(headrace.InvalidArgument, match="before the first loop"):
        ids_of(loader)

    first, second = (stateful(open_stream(batch_size=n), None, num_workers=2) for n in (32, 16))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(headrace.InvalidArgument, match="the same world_size, batch_size"):
        ids_of(second)


def test_a_pytorch_that_fails_to_import_is_not_called_missing(broker, topic, monkeypatch):
    def failing(name, *arguments, real=builtins.__import__, **options):
        if name == "torch":
            raise ImportError("libcudnn.so.9 is missing")
        return real(name, *arguments, **options)

    monkeypatch.setattr(builtins, "__import__", failing)
    with pytest.raises(headrace.MissingExtra, match="libcudnn"):
        headrace.Stream(broker.address, topic, batch_size=1, format="torch")


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("options", ["shuffle=True", "sample=0.5, snapshot='run'"])
def test_ranks_with_different_seeds_are_told(broker, topic, tmp_path, options):
    publish(broker, topic, numbered(100))
    script = f"""
import headrace, torch.distributed as dist
dist.init_process_group("gloo")
headrace.Stream({broker.address!r}, {topic!r}, batch_size=4, seed=dist.get_rank(), {options})
dist.barrier()
"""
    codes, printed = run_ranks(tmp_path, script)
    assert any(codes)
    assert "give all one seed" in printed
