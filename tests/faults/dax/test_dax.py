"""The real broker on a real DAX mount, through power cuts. Run it with `make dax-check`.

The NVDIMM is emulated, and keeps every store whether or not it was flushed. So a missing flush
cannot show here; that is for the simulator.
"""

import shutil

import pytest

import headrace
from headrace_bench.harness.wire import WireConnection
from tests.faults.dax.guest import PATIENCE_S, Guest, Machine
from tests.faults.dax.image import build_image
from tests.faults.test_kill import PARTITIONS, Load, numbers
from tests.support.apis import Transactor

pytestmark = [pytest.mark.dax, pytest.mark.timeout(1800)]

SPILLED = [str(n).encode().ljust(4000) for n in range(5000)]
"""More than twice the hot tier, so that the tail lands in recycled blocks."""
TAIL = [f"tail {n}".encode().ljust(1000) for n in range(1000)]
PERSISTENT = "is in persistent memory, flushed: it survives kill -9 and power loss"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    for program in ("qemu-system-x86_64", "cpio", "setpriv", "dpkg-deb", "/sbin/mkfs.ext4"):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")
    folder = tmp_path_factory.mktemp("image")
    yield build_image(folder)
    shutil.rmtree(folder)


@pytest.fixture
def machine(image, tmp_path):
    yield Machine(image, tmp_path)
    for device in tmp_path.glob("*.img"):
        device.unlink()


def write_with_an_unspilled_tail(guest):
    """Leave the disk frozen, so that nothing written from the tail on can reach it."""
    with headrace.Admin(guest.address) as admin, headrace.Producer(guest.address) as producer:

        def write(values):
            for value in values:
                producer.send("t", value)
            producer.flush()

        def unspilled_bytes():
            topic = admin.describe_topic("t")
            return topic.size_bytes - topic.disk_bytes

        admin.create_topic("t")
        write(SPILLED)
        guest.wait_for(lambda: unspilled_bytes() == 0, "spill", PATIENCE_S)
        guest.run(f"fsfreeze --freeze /host{guest.machine.disk}")
        write(TAIL)
        assert unspilled_bytes() > sum(map(len, TAIL))


def read(guest, topic):
    with headrace.Consumer(guest.address, topic, follow=False) as consumer:
        return [record.value for record in consumer]


@pytest.mark.parametrize("flush", ["libpmem", "msync"])
def test_what_only_dax_held_survives_a_power_cut(machine, flush, tally):
    with Guest(machine) as guest:
        if flush == "msync":
            guest.run("mount --bind /dev/null /host/usr/lib/x86_64-linux-gnu/libpmem.so.1")
        guest.serve(hot_dir=machine.pmem)
        assert f"DAX, flushed by {flush}" in guest.log
        assert PERSISTENT in guest.log
        with WireConnection(guest.address) as wire:
            wire.create_topic("transactions", 1)
            transactor = Transactor(wire, "x")
            transactor.write("transactions", b"spilled")
            write_with_an_unspilled_tail(guest)
            transactor.write("transactions", b"aborted", commit=False)
            transactor.write("transactions", b"committed")
        # The kernel's own word: `sf` marks a mapping made with MAP_SYNC.
        blocks = guest.run(
            "cat /proc/[0-9]*/smaps | awk '/^[0-9a-f]+-/ {f=$6} /^VmF/ && f~/slab$/'"
        )
        assert {"sf" in line.split() for line in blocks.splitlines()} == {True}

    with Guest(machine) as guest:
        guest.serve(hot_dir=machine.pmem)
        assert "recovered from the hot tier" in guest.log
        assert read(guest, "t") == SPILLED + TAIL
        assert read(guest, "transactions") == [b"spilled", b"committed"]
    tally(**{"unspilled records found": len(TAIL)})


def test_the_same_cut_takes_the_tail_from_shared_memory(machine, tally):
    with Guest(machine) as guest:
        guest.serve(hot_dir="/dev/shm", max_unsynced="off")
        assert "8 MiB, emulated" in guest.log
        assert PERSISTENT not in guest.log
        write_with_an_unspilled_tail(guest)

    with Guest(machine) as guest:
        guest.serve(hot_dir="/dev/shm")
        assert "the tail of each partition may have been lost" in guest.log
        assert read(guest, "t") == SPILLED
    tally(**{"unspilled records lost": len(TAIL)})


def test_power_cuts_under_load_lose_and_duplicate_nothing(machine, tally):
    settings = {"hot_dir": machine.pmem, "num_partitions": PARTITIONS, "segment_size": "3MiB"}
    load, cuts = Load(f"127.0.0.1:{machine.port}"), 3
    load.start()
    try:
        for cut in range(1, cuts + 1):
            with Guest(machine) as guest:
                guest.serve(**settings)
                guest.wait_for(lambda n=cut: load.count() > n * 30_000, "take the load", PATIENCE_S)
    finally:
        load.finish()

    with Guest(machine) as guest:
        guest.run(f"umount /host{machine.pmem}")
        assert "mount it" in guest.run(guest.serve_command(**settings), status=1)
        guest.mount_pmem()
        guest.serve(**settings)
        assert load.producer.flush(PATIENCE_S) == 0
        assert load.count() == load.sent
        for partition in range(PARTITIONS):
            assert numbers(guest, partition) == list(range(partition, load.sent, PARTITIONS))
    tally(**{"power cuts": cuts, "records": load.sent})
