import json
import shutil

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import headrace
from headrace.units import GIB, MIB
from headrace_bench.datasets import flights_path
from headrace_bench.harness.process import free_ports
from tests.support.commands import fails, succeeds
from tests.support.tables import numbered, publish, read_table


def test_flights_round_trip_exactly_through_an_8_mib_hot_tier(start, flights, tmp_path):
    broker = start(hot_size="8MiB")
    at = ("--broker", broker.address)
    assert json.loads(succeeds("load", "flights", flights_path(), "--json", *at))["rows"] == 336_776
    topic = headrace.Admin(broker.address).describe_topic("flights")
    assert topic.hot_bytes <= 8 * MIB < topic.size_bytes / 5
    assert topic.config["retention.ms"] == "-1"

    table = read_table(broker, "flights")
    assert table == flights == read_table(broker, "flights", transport="network")
    assert pc.sum(table["distance"]).as_py() == 350_217_607
    assert table["dep_delay"].null_count == 8255
    assert pc.sum(pc.greater(table["dep_delay"], 60)).as_py() == 26_581

    for name in ("out.parquet", "out.csv"):
        succeeds("export", "flights", tmp_path / name, *at)
        succeeds("load", name, tmp_path / name, *at)
        assert read_table(broker, name).cast(flights.schema) == flights  # Parquet has no seconds.
    assert pq.read_table(tmp_path / "out.parquet").cast(flights.schema) == flights


def test_ten_times_a_256_mib_hot_tier_round_trips_with_other_memory_flat(start, hot_dir, tmp_path):
    if shutil.disk_usage(hot_dir).free < 300 * MIB or shutil.disk_usage(tmp_path).free < 4 * GIB:
        pytest.skip("it needs 300 MiB of shared memory and 4 GiB of disk")
    broker = start(hot_size="256MiB")
    process, rows, private_bytes = psutil.Process(broker.process.pid), 2 * MIB, []

    def measure():
        memory = process.memory_info()
        private_bytes.append(memory.rss - memory.shared)

    def part(number):
        ids = np.arange(number * rows, (number + 1) * rows, dtype=np.uint64)
        return {"id": ids, "noise": ids * np.uint64(0x9E3779B97F4A7C15)}

    with headrace.Producer(broker.address) as producer:
        for number in range(80):
            producer.send_table("t", part(number))
            measure()
    assert headrace.Admin(broker.address).describe_topic("t").size_bytes > 2560 * MIB
    with headrace.Stream(broker.address, "t", batch_size=rows) as stream:
        assert len(stream) == 80
        for number, batch in enumerate(stream):
            assert all(np.array_equal(batch[name], sent) for name, sent in part(number).items())
            measure()
    print("private MiB:", [round(private_bytes[step] / MIB) for step in (7, 79, 87, 159)])
    assert max(private_bytes[:80]) - private_bytes[7] < 16 * MIB
    assert max(private_bytes[80:]) - private_bytes[7] < 96 * MIB  # The workers' read buffers.
    assert sum(path.stat().st_size for path in hot_dir.glob("*/*")) <= 256 * MIB


def test_odd_file_names_stay_text(broker, topic, tmp_path):
    source, target = tmp_path / "[bold] $(x) é.csv", tmp_path / "s3:[red] *.csv.gz"
    source.write_text("a,b\n1,x\n")
    succeeds("load", topic, source, "--broker", broker.address)
    assert str(target) in succeeds(
        "export", topic, target, "--column", "b", "--broker", broker.address
    )
    assert pa.input_stream(target).read() == b'"b"\n"x"\n'


def test_a_pipe_can_be_loaded(broker, topic):
    succeeds("load", topic, "/dev/stdin", "--broker", broker.address, input="a\n1\n2\n")
    assert read_table(broker, topic).to_pydict() == {"a": [1, 2]}


def test_a_load_with_one_bad_file_writes_nothing(broker, topic, tmp_path):
    (tmp_path / "good.csv").write_text("a,b\n1,2\n")
    (tmp_path / "bad.csv").write_text("a,b\n" + "1,2\n" * 1000 + "3\n")
    at = ("--broker", broker.address)
    assert "data row 1001 of bad.csv has 1 field(s), not 2" in fails(
        "load", topic, "good.csv", "bad.csv", *at, cwd=tmp_path
    )
    assert "cannot read absent.csv: No such file" in fails(
        "load", topic, "good.csv", "absent.csv", *at, cwd=tmp_path
    )
    assert f"there is no topic {topic!r}" in fails("export", topic, tmp_path / "out.csv", *at)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["out.csv"], "column 'image' is extension"),
        (["out.csv", "--column", "idd"], "did you mean 'id'?"),
        (["out.xlsx"], "end it in .parquet"),
        (["absent/out.parquet"], "cannot write absent/out.parquet: No such file"),
    ],
)
def test_a_failed_export_leaves_the_old_file(broker, topic, tmp_path, arguments, message):
    publish(broker, topic, {"id": numbered(2)["id"], "image": np.zeros((2, 2))})
    (tmp_path / "out.csv").write_text("old")
    assert message in fails("export", topic, *arguments, "--broker", broker.address, cwd=tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.csv", "old")]


def test_an_unreachable_broker_gets_one_line():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    assert f"cannot reach a broker at {address}" in fails("load", "t", "x.csv", "--broker", address)
