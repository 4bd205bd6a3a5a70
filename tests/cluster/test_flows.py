"""A flow's rows, on a cluster."""

import headrace
from headrace_flow.engine.topics import Topics
from tests.support.clusters import create_on
from tests.support.tables import numbered, publish, read_table


def test_the_same_rows_have_the_same_name_through_a_failover_and_after_it_is_dropped(start_cluster):
    first, second = start_cluster(2).brokers.values()
    create_on(first, "t", [0, 1])
    publish(first, "t", numbered(10))
    rows = Topics(first.address).take("t")
    assert first.stop() == 0
    assert Topics(second.address).take("t") == rows
    headrace.Admin(second.address).drop_snapshot("t", rows.name)
    publish(second, "t", numbered(5))
    Topics(second.address).ensure_snapshot(rows)
    assert read_table(second, "t", snapshot=rows.name).num_rows == 10
