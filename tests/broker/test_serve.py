import json
import os
import shutil
import signal
import socket
import sys
import urllib.error
import urllib.request

import psutil
import pytest

import headrace
from headrace import Error
from headrace.units import GIB, MIB
from headrace_bench.harness.headrace import Headrace
from headrace_bench.harness.process import free_ports
from headrace_bench.harness.wire import METADATA, WireConnection
from headrace_broker.tiers.sizing import auto_size
from tests.support.clusters import read
from tests.support.commands import fails
from tests.support.records import batch_of, produce, stored_values


def get(broker, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{broker.http_port}{path}") as response:
        return json.load(response)


def write(broker, value):
    with WireConnection(broker.address) as wire:
        wire.create_topic("t", 1)
        produce(wire, "t", batch_of(value))


@pytest.mark.parametrize(
    ("settings", "promise"),
    [
        ({}, "power loss can take the last 1 s"),
        ({"max_unsynced": "off"}, "can take all that is not yet spilled"),
        ({"durability": "disk"}, "in a synced file"),
    ],
)
def test_it_says_what_it_promises(start, settings, promise):
    broker = start(**settings)
    assert promise in broker.log
    assert "emulated" in broker.log
    assert "persistent" not in broker.log
    assert get(broker, "/ready")["ready"] is True


def test_a_clean_stop_spills_everything_and_frees_the_memory(start, hot_dir):
    broker = start()
    write(broker, b"last words")
    assert broker.stop() == 0
    assert not list(hot_dir.iterdir())
    [segment] = broker.data_dir.glob("partitions/*/00000000000000000000.log")
    assert b"last words" in segment.read_bytes()


@pytest.mark.parametrize("handling", ["SIG_DFL", "SIG_IGN"])
def test_a_closed_terminal_stops_it_cleanly_unless_under_nohup(tmp_path, hot_dir, handling):
    window, device = (os.fdopen(fd, "rb") for fd in os.openpty())
    launcher = (
        f"import os, signal, sys; signal.signal(signal.SIGHUP, signal.{handling}); os.setsid(); "
        f"os.set_inheritable(os.open({os.ttyname(device.fileno())!r}, os.O_RDWR), True); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    command = [sys.executable, "-c", launcher]
    with window, device, Headrace(tmp_path, command, hot_dir=hot_dir, hot_size="16MiB") as broker:
        window.close()
        if handling == "SIG_DFL":
            assert broker.process.wait(30) == 0
            assert not list(hot_dir.iterdir())
        else:
            write(broker, b"still here")
            assert stored_values(broker, "t") == [b"still here"]


@pytest.mark.parametrize("shards", [1, 2])
def test_sighup_without_tls_does_not_stop_it(start, shards):
    broker = start(shards=shards)
    processes = [first := psutil.Process(broker.process.pid), *first.children()]
    for process in processes:  # As `systemctl kill` does.
        process.send_signal(signal.SIGHUP)
    with headrace.Producer(broker.address) as producer:
        producer.send("t", b"still here")
    assert read(broker.address, "t") == [b"still here"]
    assert [first, *first.children()] == processes
    assert broker.stop() == 0


def test_a_restart_frees_the_memory_of_a_killed_broker(start, hot_dir):
    start().kill()
    [abandoned] = hot_dir.iterdir()
    start()
    assert not abandoned.exists()


def test_a_plain_folder_serves_as_the_hot_tier(start, tmp_path):
    broker = start(hot_dir=tmp_path / "a folder")
    write(broker, b"kept")
    broker.kill()
    assert stored_values(start(hot_dir=tmp_path / "another"), "t") == [b"kept"]


def test_two_brokers_share_a_hot_folder_without_colliding(start):
    first, second = start("first"), start("second")
    write(first, b"1")
    write(second, b"2")
    first.kill()
    assert stored_values(start("first"), "t") == [b"1"]
    assert stored_values(second, "t") == [b"2"]


def test_a_copy_of_a_data_folder_leaves_the_original_its_hot_tier(start, tmp_path, hot_dir):
    original = start()
    write(original, b"kept")
    original.kill()
    [hot] = hot_dir.iterdir()
    shutil.copytree(original.data_dir, tmp_path / "copy" / "data")
    start("copy")
    assert hot.exists()


def test_a_moved_data_folder_takes_its_hot_tier_along(start, tmp_path):
    start().kill()
    (tmp_path / "broker").rename(tmp_path / "moved")
    start()
    assert "recovered from the hot tier" in start("moved").log


def test_a_damaged_record_of_the_hot_tier_is_not_taken_for_its_loss(start):
    (broker := start()).kill()
    run = broker.data_dir / "run.json"
    run.write_text(run.read_text().replace('"boot_id":"', '"boot_id":"0'))
    with pytest.raises(Error, match=r"run\.json is damaged \(it fails its checksum"):
        start()


def test_a_broker_whose_hot_tier_is_deleted_spills_and_stops(start, hot_dir):
    broker = start()
    with headrace.Producer(broker.address) as producer:
        producer.send("t", b"kept")
    shutil.rmtree(next(hot_dir.iterdir()), ignore_errors=True)
    assert broker.process.wait(30) == 1
    assert "was deleted, so writes would no longer survive" in broker.log
    broker = start()
    assert stored_values(broker, "t") == [b"kept"]
    assert "may have been lost" not in broker.log


def test_persistent_memory_that_is_not_mounted_is_waited_for(start, hot_dir):
    broker = start()
    broker.kill()
    run = broker.data_dir / "run.json"
    as_on_dax = {"boot_id": None, "checksum": None}
    run.write_text(json.dumps(json.loads(run.read_text()) | as_on_dax))
    [folder] = hot_dir.iterdir()
    shutil.rmtree(folder)
    with pytest.raises(Error, match="mount it, or if it is lost for good"):
        start()
    folder.mkdir()
    assert "may have been lost" in start().log


def test_the_pool_sizes_itself_to_what_is_free():
    assert auto_size(64 * MIB, memory_bytes=8 * GIB) == 32 * MIB
    assert auto_size(50 * GIB, memory_bytes=512 * MIB) == 128 * MIB
    assert auto_size(50 * GIB, memory_bytes=100 * GIB) == GIB
    assert auto_size(500 * GIB, memory_bytes=None) == 250 * GIB


def test_it_advertises_what_it_is_told_to(start):
    with WireConnection(start(advertised_address="broker.example").address) as wire:
        assert wire.call(METADATA, 4, topics=[]).brokers[0].host == "broker.example"


def test_each_listener_advertises_its_own_address(start):
    [port] = free_ports(1)
    second = {"second_listener": f"127.0.0.1:{port}", "second_advertised_address": "inside:29092"}
    broker = start(advertised_address="[::1]:1234", **second)
    for address, expected in [
        (broker.address, ("::1", 1234)),
        (f"127.0.0.1:{port}", ("inside", 29092)),
    ]:
        with WireConnection(address) as wire:
            answers = wire.call(METADATA, 4, topics=[]).brokers[0], wire.call(10, 0, key="g")
        assert [(each.host, each.port) for each in answers] == [expected] * 2


def test_an_http_error_names_its_cause(broker):
    with pytest.raises(urllib.error.HTTPError) as caught:
        get(broker, "/api/v1/topics/absent")
    assert caught.value.code == 404
    assert "there is no topic 'absent'" in json.load(caught.value)["error"]


@pytest.fixture
def serve(tmp_path, hot_dir):
    folder = f"--set=data_dir={tmp_path / 'd'}"
    base = ["serve", folder, "--hot-dir", hot_dir, "--port=0", "--http-port=0"]
    return lambda *flags: fails(*base, *flags)


def test_a_second_broker_on_one_data_folder_is_refused(start, serve):
    first = start()
    assert f"in use by another broker (process {first.process.pid})" in serve(
        "--data-dir", first.data_dir
    )
    write(first, b"still here")


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_taken_port_is_named_with_its_flag(serve, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert serve(flag, port).endswith(
            f"port {port} is taken; stop what is using it, or choose another {flag}"
        )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "hot_sise=8MiB"], "did you mean 'hot_size'?"),
        (["--set", "hot_size"], "write it as --set KEY=VALUE"),
        (["--hot-size", "lots"], "write it like 512MiB"),
        (["--hot-size", "900TiB"], "lower --hot-size"),
        (["--durability", "cold"], "use hot or disk"),
        (["--config", "absent.toml"], "cannot read absent.toml"),
        (["--data-dir", "/dev/null/d"], "choose another --data-dir"),
        (["--hot-dir", "/dev/null/h"], "choose another --hot-dir"),
    ],
)
def test_a_bad_setting_gets_one_line(serve, hot_dir, flags, message):
    assert message in serve(*flags)
    assert not list(hot_dir.iterdir())


def test_a_stop_while_the_pool_is_being_made_frees_it(start, hot_dir):
    for _ in range(5):
        assert start(hot_size="512MiB").stop() == 0
        assert list(hot_dir.iterdir()) == []
