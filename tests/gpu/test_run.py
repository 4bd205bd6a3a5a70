"""`headrace share run`, with real processes on simulated GPUs."""

import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from headrace.units import GIB
from tests.support.commands import eventually, headrace_command
from tests.support.profiles import rows_of
from tests.support.tables import numbered, publish
from tests.support.trainers import TRAINER

SHOW = "import json, os; print(json.dumps(dict(os.environ)))"
WAIT = "import time; print('up'); time.sleep(150)"


def job(name, script, gib=1, **more):
    return {"name": name, "command": [sys.executable, "-c", script], "gpu_memory": f"{gib}G"} | more


def run(*arguments, **options):
    return headrace_command("share", "run", *arguments, **options)


def environments(result):
    assert result.returncode == 0, result.stderr
    pairs = (line.split(" ", 1) for line in result.stdout.splitlines())
    return {name.strip("[]"): json.loads(text) for name, text in pairs}


@contextmanager
def running(folder, *arguments):
    """Yield the command, and a function that returns all that it has printed."""
    log = folder / "log.txt"
    command = [sys.executable, "-m", "headrace", "share", "run", *map(str, arguments)]
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process, log.read_text
        finally:
            process.kill()


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_job_is_given_its_device_by_uuid_and_its_cap(gpus, jobs_file, monkeypatch):
    gpus.set({"uuid": "GPU-a", "gib": 16}, {"uuid": "b", "slices": [{"uuid": "MIG-x", "gib": 10}]})
    file = jobs_file(job("big", SHOW, 12), job("small", SHOW, 5))
    big, small = map(environments(run(file)).get, ("big", "small"))
    assert (big["CUDA_VISIBLE_DEVICES"], small["CUDA_VISIBLE_DEVICES"]) == ("GPU-a", "MIG-x")
    assert int(big["HEADRACE_GPU_MEMORY"]) == 12 * GIB
    assert float(small["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == 0.5
    assert not {"XLA_CLIENT_MEM_FRACTION", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"} & big.keys()

    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.9")
    big = environments(run(file))["big"]
    assert float(big["XLA_CLIENT_MEM_FRACTION"]) == 0.75
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in big


def test_mps_enforces_the_cap_when_it_is_there(gpus, jobs_file, tmp_path):
    gpus.set({"uuid": "GPU-a", "gib": 16})
    (tmp_path / "mps").mkdir()
    (tmp_path / "mps" / "control").touch()
    file = jobs_file(job("a", SHOW, 2))
    assert environments(run(file))["a"]["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=2560M"
    assert "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT" not in environments(run(file, "--no-mps"))["a"]


def test_a_failure_leaves_the_others_running_and_the_queue_moving(jobs_file, tmp_path):
    patient = "import os, time\nwhile not os.path.exists('done'): time.sleep(0.01)"
    file = jobs_file(
        job("patient", patient, 7),
        job("fails", "raise SystemExit(3)", 7),
        job("killed", "import os; os.kill(os.getpid(), 9)", 6),
        job("missing", "", 6, command=["no-such-program"]),
        job("last", "open('done', 'w')", 5),
    )
    result = run(file, "--gpus", "1x16GiB", cwd=tmp_path)
    assert result.returncode == 3
    assert "patient ended with code 0" in result.stderr
    assert result.stderr.index("fails ended") < result.stderr.index("killed started")
    assert result.stderr.endswith("failed: fails (3), killed (137), missing (127)\n")


def test_a_job_waits_for_memory_that_others_hold(gpus, jobs_file, tmp_path):
    gpus.set({"uuid": "GPU-a", "gib": 16, "used_gib": 12})
    with running(tmp_path, jobs_file(job("a", "", 8), job("b", WAIT, 1))) as (_, log):
        eventually(lambda: "a is queued" in log())
        gpus.set({"uuid": "GPU-a", "gib": 16, "used_gib": 2})
        eventually(lambda: "a ended with code 0" in log())


def test_described_gpus_stay_within_those_that_are_visible(jobs_file, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    file = jobs_file(job("a", SHOW))
    assert environments(run(file, "--gpus", "16GiB"))["a"]["CUDA_VISIBLE_DEVICES"] == "3"
    assert "allow only '3'" in run(file, "--gpus", "2x16GiB").stderr


def test_a_described_gpus_number_means_to_cuda_what_it_does_to_nvml(jobs_file, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    found = environments(run(jobs_file(job("a", SHOW)), "--gpus", "16GiB"))
    assert found["a"]["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"


def test_jobs_are_stopped_even_while_nobody_reads_the_logs(jobs_file):
    file = jobs_file(job("a", "while True: print('x' * 999)"))
    command = [sys.executable, "-m", "headrace", "share", "run", file, "--gpus", "16GiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            [_keeper, child] = psutil.Process(process.pid).children(recursive=True)
            eventually(lambda: child.status() == psutil.STATUS_SLEEPING)
            process.terminate()
            eventually(lambda: is_gone(child.pid))
        finally:
            process.kill()


def test_lines_stay_whole_and_prefixed_and_arguments_stay_text(jobs_file):
    chatty = "import os\nfor n in range(2000): os.write(1, b'a' * 50); os.write(1, b'z\\n')"
    odd = r"import os, sys; print(sys.argv[1]); os.write(2, b'1%\r2%\r\n\xff end')"
    text = "$(id) `x` ; * [red]"
    file = jobs_file(
        job("a", chatty), job("b", chatty), job("c", "", command=[sys.executable, "-c", odd, text])
    )
    command = [sys.executable, "-m", "headrace", "share", "run", file, "--gpus", "16GiB"]
    result = subprocess.run(command, capture_output=True, check=True, timeout=60)
    expected = [f"[{name}] {'a' * 50}z" for name in "ab" for _ in range(2000)] + [f"[c] {text}"]
    assert sorted(result.stdout.decode().splitlines()) == expected
    for line in (b"[c] 1%\r", b"[c] 2%\r\n", b"[c] \xff end\n"):
        assert line in result.stderr


def test_jobs_come_from_the_command_line_too():
    command = f"{sys.executable} -c '{SHOW}'"
    sizes = ("--gpu-memory", "1GiB", "--gpu-memory", "2GiB")
    found = environments(run("--job", command, "--job", command, *sizes, "--gpus", "2x4GiB"))
    assert {name: env["CUDA_VISIBLE_DEVICES"] for name, env in found.items()} == {
        "job-2": "0",
        "job-1": "1",
    }


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_signal_reaches_every_job_and_ends_the_queue(jobs_file, tmp_path, number):
    handle = f"import signal; signal.signal({number}, lambda *_: (print('saved'), exit(0)));"
    stubborn = f"import signal; signal.signal({number}, signal.SIG_IGN);"
    file = jobs_file(job("a", handle + WAIT, 7), job("b", stubborn + WAIT, 7), job("c", WAIT, 7))
    with running(tmp_path, file, "--gpus", "16GiB", "--grace", "2s") as (process, log):
        eventually(lambda: log().count("] up") == 2)
        process.send_signal(number)
        assert process.wait(30) == 128 + number
    for line in ("[a] saved", "b ended with code 137", "c will not start"):
        assert line in log()


def test_other_signals_are_passed_on_and_stop_nothing(jobs_file, tmp_path):
    script = "import signal; signal.signal(signal.SIGUSR1, lambda *_: exit(0));" + WAIT
    file = jobs_file(job("a", script, 9), job("b", "print('ran')", 9))
    with running(tmp_path, file, "--gpus", "16GiB") as (process, log):
        eventually(lambda: "[a] up" in log())
        process.send_signal(signal.SIGUSR1)
        assert process.wait(30) == 0
    assert "[b] ran" in log()


def test_no_process_outlives_its_job_or_the_command(jobs_file, tmp_path):
    orphan = ["sh", "-c", "setsid sleep 150 & echo $!"]
    result = run(jobs_file(job("a", "", command=orphan)), "--gpus", "16GiB")
    assert is_gone(int(result.stdout.split()[1]))

    stubborn = ["sh", "-c", "trap '' TERM; (setsid sleep 150 & echo $! $$ up); sleep 150"]
    file = jobs_file(job("a", "", command=stubborn))
    with running(tmp_path, file, "--gpus", "16GiB", "--grace", "100ms") as (_, log):
        pids = eventually(lambda: re.search(r"(\d+) (\d+) up", log())).groups()
    eventually(lambda: all(is_gone(int(pid)) for pid in pids))


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--log-dir={}"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("launcher", [[], TORCHRUN], ids=["alone", "torchrun"])
def test_a_trainer_saves_its_checkpoint_while_its_workers_still_run(jobs_file, tmp_path, launcher):
    launcher = [word.format(tmp_path) for word in launcher]
    command = [*launcher, sys.executable, "-c", TRAINER, str(tmp_path / "saved")]
    file = jobs_file(job("a", "", command=command))
    with running(tmp_path, file, "--gpus", "16GiB") as (process, log):
        eventually(lambda: "[a] up" in log(), 90)
        process.terminate()
        assert process.wait(60) == 0, log()
    assert (tmp_path / "saved").read_text() == "2 workers"


RANK = """
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"asked\\n"))
os.write(1, b"rank %d\\n" % os.getpid())
time.sleep(150)
"""


@pytest.mark.usefixtures("torch")
def test_torchruns_ranks_are_asked_to_stop_and_then_killed(jobs_file, tmp_path):
    torchrun = [word.format(tmp_path) for word in TORCHRUN]
    command = [*torchrun, "--nproc-per-node=2", sys.executable, "-c", RANK]
    with running(tmp_path, jobs_file(job("a", "", command=command)), "--gpus", "16GiB") as started:
        process, log = started
        eventually(lambda: log().count("[a] rank ") == 2, 90)
        process.terminate()
        eventually(lambda: log().count("[a] asked") == 2)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 137
    ranks = [int(pid) for pid in re.findall(r"\[a\] rank (\d+)", log())]
    assert [pid for pid in ranks if not is_gone(pid)] == []


SAVES = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
if not (worker := os.fork()):
    os.execvp("sleep", ["sleep", "150"])
print("up")
number = signal.sigwait({signal.SIGINT, signal.SIGTERM, signal.SIGUSR1})
signal.sigtimedwait({signal.SIGUSR2}, 0.3)  # A wrapper has ended by now, if it is going to.
pending = open(f"/proc/{worker}/status").read().split("ShdPnd:")[1].split()[0]
print("saved on", number, "and its worker has signals", int(pending, 16))
os.kill(worker, signal.SIGKILL)
"""


@pytest.mark.parametrize(
    ("wrapper", "number"),
    [
        (["sh", "-c", '"$@"; echo went on', "sh"], signal.SIGTERM),
        (["bash", "-c", '"$@"; true', "bash"], signal.SIGINT),
        (["sh", "-c", '"$@"; true', "sh"], signal.SIGUSR1),
        (["bash", "-c", 'trap true TERM; "$@" | tee /dev/null', "bash"], signal.SIGTERM),
        (
            [sys.executable, "-c", "import subprocess as s, sys; s.run(sys.argv[1:])"],
            signal.SIGTERM,
        ),
    ],
)
def test_a_signal_reaches_a_trainer_under_a_wrapper_and_not_its_worker(
    jobs_file, tmp_path, wrapper, number
):
    file = jobs_file(job("a", "", command=[*wrapper, sys.executable, "-c", SAVES]))
    with running(tmp_path, file, "--gpus", "16GiB") as (process, log):
        eventually(lambda: "[a] up" in log())
        process.send_signal(number)
        process.wait(60)
    assert f"[a] saved on {number} and its worker has signals 0\n" in log()
    assert "went on" not in log()


def test_the_clean_up_of_a_shell_that_was_asked_to_stop_is_left_to_run(jobs_file, tmp_path):
    script = "trap 'sleep 0.3 && echo cleaned; exit' TERM; sh -c 'echo up; exec sleep 150'"
    file = jobs_file(job("a", "", command=["sh", "-c", 'sh -c "$1"; true', "sh", script]))
    with running(tmp_path, file, "--gpus", "16GiB") as (process, log):
        eventually(lambda: "[a] up" in log())
        process.terminate()
        process.wait(60)
    assert "[a] cleaned" in log()


def test_each_job_gets_a_profile_of_its_own(broker, topic, jobs_file, tmp_path, monkeypatch):
    publish(broker, topic, numbered(100))
    script = f"import headrace; list(headrace.Stream('{broker.address}', '{topic}', batch_size=%d))"
    monkeypatch.setenv("HEADRACE_PROFILE", str(tmp_path / "trace.json"))
    file = jobs_file(job("a", script % 10), job("../b", script % 50))
    assert run(file, "--gpus", "16GiB").returncode == 0
    traces = tmp_path.glob("trace.*.json")
    assert sorted(rows_of(trace)["stream fetch"]["occurrences"] for trace in traces) == [2, 10]
