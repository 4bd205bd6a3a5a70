import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.gpu.jobs import Job, gather_jobs
from headrace.gpu.packing import GpuDevice, Packer
from headrace.units import GIB
from tests.support.commands import fails, succeeds


def job(name, gib, priority=0):
    return {"name": name, "command": "true", "gpu_memory": f"{gib}GiB", "priority": priority}


def plan(*arguments):
    found = json.loads(succeeds("share", "plan", *arguments, "--json"))
    return {each["job"]: each["gpu"] for each in found["placed"]}, found["queued"]


@pytest.mark.parametrize(
    ("gpus", "jobs", "placed", "queued"),
    [
        ("2x16GiB", [job("a", 2), job("b", 2)], {"a": 0, "b": 1}, []),
        ("1x16GiB", [job("a", 8), job("b", 8)], {"a": 0}, ["b"]),
        (
            "2x16GiB",
            [job("a", 7), job("b", 7), job("c", 4.5), job("d", 4.5), job("e", 4.5)],
            {"a": 0, "b": 0, "c": 1, "d": 1, "e": 1},
            [],
        ),
        ("16GiB", [job("a", 12), job("b", 6, "high")], {"b": 0}, ["a"]),
        ("16GiB", [job("a", 10), job("b", 10), job("c", 4, "low")], {"a": 0, "c": 0}, ["b"]),
        ("1x8GiB, 1x40GB", [job("a", 30), job("b", 7)], {"a": 1, "b": 0}, []),
    ],
)
def test_jobs_are_spread_packed_queued_and_backfilled(jobs_file, gpus, jobs, placed, queued):
    assert plan(jobs_file(*jobs), "--gpus", gpus) == (placed, queued)


@given(
    st.lists(st.tuples(st.integers(1, 15), st.integers(-1, 1)), min_size=1, max_size=12),
    st.lists(st.tuples(st.sampled_from([16, 24]), st.booleans()), min_size=1, max_size=3),
    st.randoms(use_true_random=False),
)
def test_no_gpu_is_ever_overfilled_and_every_job_gets_its_turn(wanted, cards, random):
    waiting = [Job(str(n), ("x",), gib * GIB, priority) for n, (gib, priority) in enumerate(wanted)]
    ids = [f"{'MIG' if is_slice else 'GPU'}-{n}" for n, (_, is_slice) in enumerate(cards)]
    packer = Packer([GpuDevice(n, ids[n], "", gib * GIB) for n, (gib, _) in enumerate(cards)])
    running = {}
    while waiting:
        running |= packer.place(waiting, running)
        waiting = [job for job in waiting if job not in running]
        for device in packer.devices:
            tenants = [job for job in running if running[job] == device]
            assert sum(map(packer.need, tenants)) <= device.total_bytes
            assert len(tenants) <= 1 or not device.is_slice
        del running[random.choice(list(running))]


def test_backfilling_stops_where_it_alone_keeps_a_higher_priority_out():
    packer = Packer([card := GpuDevice(0, "0", "", 16 * GIB)])
    big, low, next_low = (
        Job(name, ("x",), gib * GIB, priority)
        for name, gib, priority in [("big", 13, 0), ("low", 4, -1), ("next", 4, -1)]
    )
    assert packer.place([big, next_low], {low: card}) == {}
    assert packer.place([big, next_low], {}) == {big: card}


@pytest.mark.parametrize("command", ["plan", "run"])
def test_a_job_that_can_never_fit_is_refused_by_name_before_any_starts(jobs_file, command):
    file = jobs_file(job("small", 1), job("giant", 16))
    message = fails("share", command, file, "--gpus", "2x16GiB")
    assert "'giant' (16 GiB) can never fit" in message
    assert plan(file, "--gpus", "2x16GiB", "--headroom", "0")[1] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no jobs"),
        ("[job]\nname = 'a'", "double brackets"),
        ("[[jobs]]", "'jobs' in"),
        ("[[job]]\nname = a", "not valid TOML"),
        ("[[job]]\nname = 'a'\ngpu_mem = '1GiB'", "did you mean 'gpu_memory'"),
        ("[[job]]\nname = 'a'\ngpu_memory = '1GiB'", "has no command"),
        ("[[job]]\nname = 'a'\ncommand = 'x'\ngpu_memory = 4096", "give a unit"),
        ("[[job]]\nname = 'a'\ncommand = 'x'\ngpu_memory = 'lots'", "not a size"),
        ("[[job]]\nname = 'a'\ncommand = []\ngpu_memory = '1G'", "command is []"),
        ("[[job]]\nname = 'a'\ncommand = 'x > y'\ngpu_memory = '1G'", "no shell"),
        ("[[job]]\nname = 'a'\ncommand = 'x \"y'\ngpu_memory = '1G'", "closing quotation"),
        ("[[job]]\nname = 'a'\ncommand = 'x'\ngpu_memory = '1G'\npriority = 1.5", "whole number"),
        ("[[job]]\nname = 'a'\ncommand = 'x'\ngpu_memory = '1G'\n" * 2, "2 jobs are named 'a'"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "jobs.toml").write_text(text)
    assert cause in fails("share", "plan", tmp_path / "jobs.toml", "--gpus", "1x16GiB")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read(tmp_path, encoding):
    text = "[[job]]\r\nname = 'Zoë'\r\ncommand = \"x '>' 'a b'\"\r\ngpu_memory = '1.5 GiB'\r\n"
    (tmp_path / "jobs.toml").write_bytes(text.encode(encoding))
    [found] = gather_jobs(tmp_path / "jobs.toml", [], [])
    assert found == Job("Zoë", ("x", ">", "a b"), 3 * GIB // 2)


@pytest.mark.parametrize("text", ["2", "0x16GiB", "2x16", "2xA100", ""])
def test_a_bad_description_of_gpus_is_refused(text):
    arguments = ("--job", "true", "--gpu-memory", "1GiB", "--gpus", text)
    assert "like 2x16GiB" in fails("share", "plan", *arguments)


def test_gpus_are_found_through_nvml_within_what_the_variables_allow(gpus, jobs_file, monkeypatch):
    def devices(**variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            found = json.loads(succeeds("share", "plan", file, "--json"))
        return sorted(each["device"] for each in found["placed"])

    file = jobs_file(*(job(str(number), 6) for number in range(9)))
    slices = [{"uuid": "MIG-x", "gib": 20}, {"uuid": "MIG-y", "gib": 10}]
    gpus.set(
        {"uuid": "GPU-aa", "gib": 16},
        {"uuid": "GPU-bb", "gib": 16, "used_gib": 5},
        {"uuid": "GPU-cc", "gib": 40, "slices": slices},
    )
    assert devices() == ["GPU-aa", "GPU-aa", "GPU-bb", "MIG-x", "MIG-y"]
    assert devices(CUDA_VISIBLE_DEVICES="1,MIG-y") == ["GPU-bb", "MIG-y"]
    assert devices(NVIDIA_VISIBLE_DEVICES="MIG-x") == ["MIG-x"]
    assert devices(CUDA_VISIBLE_DEVICES="GPU-a", CUDA_DEVICE_MEMORY_LIMIT_0="7000m") == ["GPU-aa"]
    gpus.set({"uuid": "GPU-forbidden"}, {"uuid": "GPU-one", "gib": 80, "exclusive": True})
    assert devices() == ["GPU-one"]
    gpus.set()
    assert "--gpus 2x16GiB" in fails("share", "plan", file)
