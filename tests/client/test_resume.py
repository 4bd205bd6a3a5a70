"""A load that is stopped, or refused: the topic ends up with each row once, or with none."""

import json
import re
import shutil
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

import headrace
from headrace.files.shuffling import shuffled
from headrace.producer import RowRanges
from headrace.records.loads import Load, encode_mark
from headrace.tables.filters import decode_filters, encode_filters
from headrace.tables.statistics import describe, may_match
from tests.support.commands import eventually, fails, succeeds
from tests.support.loads import ROWS, load, loader, loading, stored_ids, write_ids
from tests.support.slow_disk import slow_writes


def stop_a_load(broker, topic, path, number):
    headrace.Admin(broker.address).create_topic(topic, partitions=3)
    with loading(broker.address, topic, path) as process:
        process.send_signal(number)
        return process.communicate()[1]


def rows_in(message):
    """Count the rows that a failed load says were written."""
    said = message.rpartition("; ")[2].replace(",", "")
    if spans := re.findall(r"(\d+)-(\d+)", said):
        return sum(int(last) - int(first) + 1 for first, last in spans)
    return int(said.split()[0])


def test_a_stopped_load_asks_for_resume_which_gives_each_row_once(broker, topic, tmp_path):
    path, at = write_ids(tmp_path / "in.parquet"), ("--broker", broker.address)
    message = stop_a_load(broker, topic, path, signal.SIGINT)
    held = len(stored_ids(broker.address, topic))
    assert rows_in(message) == held
    assert re.search(f"has {held:,} of the {ROWS:,} .*--resume", fails("load", topic, path, *at))
    moved = path.rename(tmp_path / "moved.parquet")
    report = json.loads(succeeds("load", topic, moved, "--resume", "--json", *at))
    assert (report["rows"], report["written_rows"]) == (ROWS, ROWS - held)
    load(broker.address, topic, moved, mode="resume")
    assert np.array_equal(stored_ids(broker.address, topic), np.arange(ROWS))


def test_an_unfinished_load_is_not_resumed_from_other_rows(broker, topic, tmp_path):
    address, path = broker.address, write_ids(tmp_path / "in.parquet")
    stop_a_load(broker, topic, path, signal.SIGKILL)
    write_ids(path, start=ROWS)
    other = write_ids(tmp_path / "other.parquet", start=2 * ROWS)
    for mode, *paths in (("new", path), ("resume", path), ("new", other, path), ("resume", other)):
        with pytest.raises(headrace.DataError, match="files or options differ"):
            load(address, topic, *paths, mode=mode)
    load(address, topic, other)
    succeeds("load", topic, path, "--append", "--broker", address)
    load(address, topic, path)
    assert (stored_ids(address, topic) >= ROWS).sum() == 3 * ROWS


def test_a_load_counts_and_resumes_from_what_a_lost_hot_tier_left(start, hot_dir, tmp_path):
    with slow_writes(tmp_path, bytes_per_s=1e6):
        brokers = [start(num_partitions=3, hot_size="64MiB", max_unsynced="off")]
    address, path = brokers[0].address, tmp_path / "in.parquet"
    pq.write_table(pa.table({"id": (ids := np.arange(2_500_000))}), path)

    def lose_the_hot_tier_once(rows):
        if len(brokers) == 1:
            eventually(lambda: headrace.Admin(address).describe_topic("t").records > 25)
            brokers[0].kill()
            shutil.rmtree(hot_dir)
            brokers.append(start(port=brokers[0].port, hot_size="64MiB"))

    with pytest.raises(headrace.Error) as failure:
        load(address, "t", path, advance=lose_the_hot_tier_once)
    assert rows_in(failure.value.__notes__[-1]) == len(stored_ids(address, "t")) < len(ids)
    load(address, "t", path, mode="resume")
    assert np.array_equal(stored_ids(address, "t"), ids)


def test_a_finished_load_whose_first_rows_have_expired_is_not_unfinished(broker, topic, tmp_path):
    load(broker.address, topic, path := write_ids(tmp_path / "in.parquet"))
    kafka = AdminClient({"bootstrap.servers": broker.address})
    [deletion] = kafka.delete_records([TopicPartition(topic, 0, 1)]).values()
    deletion.result()
    left = len(stored_ids(broker.address, topic))
    load(broker.address, topic, path)
    assert len(stored_ids(broker.address, topic)) == left + ROWS < 2 * ROWS


def test_two_commands_that_resume_one_load_at_once_are_found_out(broker, topic, tmp_path):
    stop_a_load(broker, topic, path := write_ids(tmp_path / "in.parquet"), signal.SIGKILL)
    with loader(broker.address, topic, path, mode="resume") as slower:
        load(broker.address, topic, path, mode="resume")
        with pytest.raises(headrace.DataError, match="twice"):
            slower.write(lambda rows: None)


def test_a_mark_leaves_a_blocks_statistics_in_use():
    block = pa.record_batch({"x": [1, 2]})
    marked = describe(block) + encode_mark(Load(1, 2, 3, 4, 5), 0)
    for value, expected in ((2, True), (3, False)):
        filters = decode_filters(encode_filters([("x", "==", value)]))
        assert may_match([marked], block.schema, filters).tolist() == [expected]


def test_a_table_that_does_not_fit_the_topic_writes_nothing(broker, topic, tmp_path):
    path, at = tmp_path / "in.csv", ("--broker", broker.address)
    path.write_text("x\na\n")
    succeeds("load", topic, path, *at)
    path.write_text("x\n1\n")
    message = fails("load", topic, path, *at)
    assert "'x' is int64, not string" in message
    assert message.endswith("no rows were written")


WRITERS = {
    "csv": lambda path, texts: path.write_text("\n".join(["x", *texts])),
    "jsonl": lambda path, texts: path.write_text("\n".join(json.dumps({"x": t}) for t in texts)),
    "parquet": lambda path, texts: pq.write_table(pa.table({"x": texts}), path),
}


@pytest.mark.parametrize(("kind", "mib"), [("csv", 5), ("jsonl", 2), ("parquet", 2)])
def test_a_long_row_leaves_no_topic_and_the_advised_size_takes_it(
    broker, topic, tmp_path, kind, mib
):
    path, at = tmp_path / f"in.{kind}", ("--broker", broker.address)
    WRITERS[kind](path, texts := ["a", "b" * (mib << 20), "c"])
    assert fails("load", topic, path, *at).endswith(f"give --block-size {mib + 1}MiB")
    with pytest.raises(headrace.TopicNotFound):
        headrace.Admin(broker.address).describe_topic(topic)
    if kind == "jsonl":  # The advice holds for a topic that exists, too.
        headrace.Admin(broker.address).create_topic(topic)
    succeeds("load", topic, path, "--block-size", f"{mib + 1}MiB", *at)
    assert headrace.read_table(broker.address, topic)["x"].to_pylist() == texts


def test_a_shuffled_load_resumes_only_as_one(broker, topic, tmp_path):
    path, at = write_ids(tmp_path / "in.parquet"), ("--broker", broker.address)
    headrace.Admin(broker.address).create_topic(topic)
    with loading(broker.address, topic, path, "--shuffle") as process:
        process.kill()
    assert "options differ" in fails("load", topic, path, "--resume", *at)
    succeeds("load", topic, path, "--resume", "--shuffle", *at)
    ids = headrace.read_table(broker.address, topic)["id"].to_numpy()
    assert np.array_equal(np.sort(ids), np.arange(ROWS))
    assert abs(np.corrcoef(ids, np.arange(ROWS))[0, 1]) < 0.02


def test_a_finished_load_is_not_written_again_in_another_order(broker, topic, tmp_path):
    (path := tmp_path / "a.csv").write_text("id\n1\n2\n3\n")
    for flag in ("--shuffle", "--resume"):
        succeeds("load", topic, path, flag, "--broker", broker.address)
    assert headrace.read_table(broker.address, topic).num_rows == 3


def test_a_shuffle_through_scratch_files_gives_the_order_of_one_in_memory():
    table = pa.table({"id": range(3000), "": pa.array(["a", "b", None] * 1000).dictionary_encode()})
    [whole] = shuffled([table])
    parts = list(shuffled([table[at : at + 700] for at in range(0, 3000, 700)], memory_bytes=1100))
    assert len(parts) > 64
    assert pa.concat_tables(parts).to_pylist() == whole.to_pylist()


def test_ctrl_c_during_a_delivery_report_loses_no_report(broker, topic, monkeypatch):
    add = RowRanges.add
    monkeypatch.setattr(RowRanges, "add", lambda *a: signal.raise_signal(signal.SIGINT) or add(*a))
    producer, before = (
        headrace.Producer(broker.address),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    try:
        with pytest.raises(KeyboardInterrupt), producer:
            producer.send_table(topic, {"id": [1, 2]})
    finally:
        signal.signal(signal.SIGINT, before)
    assert producer.acknowledged_rows == [range(2)]
