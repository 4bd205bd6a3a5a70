import json
import os
import resource
import shutil
import socket
import sys
from pathlib import Path

import pytest

from headrace.units import MIB
from headrace_bench.harness.wire import METADATA, WireConnection
from headrace_broker.settings import Address, load_settings
from headrace_broker.tiers.disk import LocalDisk
from headrace_broker.tiers.hot import RunRecord, write_run
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tools.doctor import hot
from headrace_broker.tools.doctor.checks import examine
from headrace_broker.tools.doctor.data import running_broker
from headrace_broker.tools.doctor.logind import judge_remove_ipc
from headrace_broker.tools.doctor.network import judge_advertised
from headrace_broker.tools.doctor.places import Mount
from tests.support.commands import fails, headrace_command

SHARED_MEMORY = Mount("tmpfs", Path("/dev/shm"), "tmpfs")


@pytest.fixture
def check(tmp_path, hot_dir, monkeypatch):
    """Return each check's finding, for a small broker on any ports."""
    monkeypatch.chdir(tmp_path)
    usual = {"hot_dir": hot_dir / "new", "hot_size": "8MiB", "port": 0, "http_port": 0}

    def check(**settings):
        flags = {name: str(value) for name, value in (usual | settings).items()}
        return {each.check: each for each in examine(load_settings(flags, {}, None))}

    return check


def failures(findings):
    return {name: each for name, each in findings.items() if each.status == "fail"}


def test_a_sound_host_passes_and_is_left_as_it_was(check, tmp_path, hot_dir):
    findings = check(shards=2)
    assert failures(findings) == {}
    assert {"data folder", "hot tier", "DAX", "libpmem", "RemoveIPC", "C module"} < set(findings)
    assert [*tmp_path.iterdir(), *hot_dir.iterdir()] == []


@pytest.mark.parametrize(
    ("settings", "name", "cause", "fix"),
    [
        ({"data_dir": "file/data"}, "data folder", "file is not a folder", "--data-dir"),
        ({"min_free_disk": "999999GiB"}, "disk", "producers are refused", "min_free_disk"),
        ({"hot_dir": "file"}, "hot tier", "file is not a folder", "--hot-dir"),
        ({"hot_size": "999999GiB"}, "hot tier", "has only", "--shm-size"),
        ({"shards": 3}, "hot tier", "3 shards need a --hot-size of at least 12 MiB", "fewer"),
        ({"host": "0.0.0.0"}, "access", "anyone who can reach", "set auth"),
        ({"tls_cert": "file"}, "access", "cannot use tls_cert", "PEM"),
        ({"auth": "sasl"}, "access", "there is no user", "headrace user add"),
        ({"advertised_address": "[::]"}, "advertised address", "names no host", "--advertised"),
    ],
)
def test_what_would_stop_a_broker_fails_with_its_fix(check, settings, name, cause, fix):
    Path("file").touch()
    [finding] = failures(check(**settings)).values()
    assert finding.check == name
    assert cause in finding.found
    assert fix in finding.fix


def test_a_port_is_taken_unless_this_folders_broker_has_it(check, broker):
    ports = {"port": broker.port, "http_port": broker.http_port}
    findings = check(data_dir=broker.data_dir, **ports)
    assert failures(findings) == {}
    assert f"process {broker.process.pid}" in findings["data folder"].found
    assert failures(check(**ports))["ports"].found == f"port {broker.port} is taken"


def leave_run(folder, hot_folder, *, boot_id):
    folder.mkdir()
    run = RunRecord(data_dir=str(folder), hot_folder=str(hot_folder), boot_id=boot_id, at_risk=True)
    write_run(LocalDisk(), FolderLayout(folder), run)


def test_every_shards_port_is_the_running_brokers(start):
    broker = start(shards=2, hot_size="16MiB")
    with WireConnection(broker.address) as wire:
        ports = [each.port for each in wire.call(METADATA, 1, topics=[]).brokers]
    settings = load_settings({"data_dir": broker.data_dir, "shards": 2}, {}, None)
    listening = running_broker(settings).net_connections("tcp")
    assert len(ports) == 2
    assert set(ports) <= {each.laddr.port for each in listening}


def test_room_that_a_crashed_run_holds_counts_as_free(check, tmp_path, hot_dir, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=4 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    leave_run(tmp_path / "crashed", hot_dir, boot_id="this")
    assert check(data_dir="crashed")["hot tier"].status == "fail"
    (hot_dir / "0.slab").write_bytes(bytes(4 * MIB))
    assert check(data_dir="crashed")["hot tier"].status == "ok"


def test_persistent_memory_that_is_not_mounted_fails(check, tmp_path):
    leave_run(tmp_path / "data", tmp_path / "unmounted", boot_id=None)
    assert check(data_dir="data")["data folder"].fix.startswith("mount it")


def test_shared_memory_that_the_host_cannot_back_fails(check, monkeypatch):
    monkeypatch.setattr(hot, "mount_of", lambda folder: SHARED_MEMORY)
    monkeypatch.setattr(hot, "available_memory_bytes", lambda: 6 * MIB)
    assert "only 6 MiB of memory" in failures(check())["hot tier"].found


def test_a_missing_c_module_is_a_warning(check, monkeypatch):
    monkeypatch.setitem(sys.modules, "headrace.records._kernel", None)
    finding = check()["C module"]
    assert (finding.status, "compiler" in finding.fix) == ("warn", True)


@pytest.mark.parametrize(
    ("mount", "dax", "devices", "status", "words"),
    [
        (Mount("/dev/pmem0", Path("/p"), "ext4"), True, ["/dev/pmem0"], "ok", "is persistent"),
        (Mount("/dev/pmem0", Path("/p"), "ext4"), False, ["/dev/pmem0"], "warn", "without DAX"),
        (Mount("/dev/sda1", Path("/"), "ext4"), False, [], "warn", "on a disk"),
        (SHARED_MEMORY, False, ["/dev/pmem0"], "warn", "has /dev/pmem0"),
        (SHARED_MEMORY, False, [], "ok", "emulated"),
    ],
)
def test_dax_is_told_from_its_emulations(mount, dax, devices, status, words):
    finding = hot.judge_dax(mount.point, mount, dax=dax, devices=devices)
    assert finding.status == status
    assert words in finding.found


def test_libpmem_is_missed_only_on_dax():
    assert hot.judge_libpmem(dax=True, installed=False).status == "warn"
    assert hot.judge_libpmem(dax=True, installed=True).status == "ok"
    assert hot.judge_libpmem(dax=False, installed=False).status == "ok"


SYSTEMD = {"run/systemd/system/unit": ""}
OFF = SYSTEMD | {"etc/systemd/logind.conf": "[Login]\nRemoveIPC=no\n"}


@pytest.mark.parametrize(
    ("files", "uid", "folder", "status"),
    [
        (SYSTEMD, 1000, "/dev/shm", "warn"),
        (SYSTEMD | {"etc/systemd/logind.conf": "#RemoveIPC=no"}, 1000, "/dev/shm/a", "warn"),
        (OFF | {"usr/lib/systemd/logind.conf.d/a.conf": "RemoveIPC=1"}, 1000, "/dev/shm", "warn"),
        (OFF, 1000, "/dev/shm", "ok"),
        (SYSTEMD | {"var/lib/systemd/linger/ada": ""}, 1000, "/dev/shm", "ok"),
        (SYSTEMD, 999, "/dev/shm", "ok"),
        (SYSTEMD, 1000, "/mnt/pmem", "ok"),
        ({}, 1000, "/dev/shm", "ok"),
    ],
)
def test_remove_ipc_is_a_warning_only_where_it_applies(tmp_path, files, uid, folder, status):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    finding = judge_remove_ipc(Path(folder).resolve(), uid=uid, user="ada", root=tmp_path)
    assert finding.status == status


@pytest.mark.parametrize(
    ("bound", "given", "status"),
    [
        ("0.0.0.0", None, "ok"),
        ("0.0.0.0", "broker.example", "ok"),
        ("0.0.0.0", "192.0.2.1", "ok"),
        ("0.0.0.0", "192.0.2.2", "warn"),
        ("0.0.0.0", "localhost", "warn"),
        ("127.0.0.1", "localhost", "ok"),
        ("127.0.0.1", "192.0.2.1", "warn"),
        ("0.0.0.0", "0.0.0.0", "fail"),
    ],
)
def test_an_advertised_address_is_held_to_where_the_broker_listens(bound, given, status):
    address = given and Address(given, None)
    assert judge_advertised(bound, address, {"192.0.2.1"}, setting="it").status == status


def test_the_command_takes_settings_as_serve_does_and_fails_only_for_a_failure(tmp_path, hot_dir):
    config = tmp_path / "broker.toml"
    config.write_text(f'data_dir = "data"\nhot_dir = "{hot_dir}"\nhot_size = "4MiB"')
    variables = os.environ | {"HEADRACE_CONFIG": str(config), "HEADRACE_HOT_SIZE": "6MiB"}

    def doctor(*flags, **options):
        return headrace_command("doctor", "--set=http_port=0", *flags, env=variables, **options)

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 512))

    warned = doctor("--port=0", "--json", preexec_fn=few_files)
    document = json.loads(warned.stdout)
    found = {each["check"]: each for each in document["findings"]}
    assert (warned.returncode, warned.stderr, document["ok"]) == (0, "", True)
    assert found["data folder"]["found"] == f"{tmp_path / 'data'} can be made"
    assert found["hot tier"]["found"] == f"6 MiB fits in {hot_dir}"
    assert found["open files"]["status"] == "warn"
    assert found["open files"]["found"].startswith("a limit of 512")

    with socket.create_server(("127.0.0.1", 0)) as taken:
        failed = doctor(f"--port={taken.getsockname()[1]}")
    assert failed.returncode == 1
    assert "FAIL  ports" in failed.stdout
    assert "fix: stop what is using it" in failed.stdout
    assert "did you mean 'hot_size'" in fails("doctor", "--set=hot_sise=1GiB")
