"""The metrics behind the alerts for replication."""

import time

from tests.support.clusters import create_on, elect_uncleanly, placement, write
from tests.support.commands import eventually
from tests.web.test_monitoring import scrape, value


def test_a_short_isr_and_an_election_that_lost_records_are_told(start_cluster):
    cluster, began = start_cluster(2), time.time()
    leader = cluster.brokers[0]
    create_on(leader, "strict", (0, 1), min_insync_replicas=2)
    create_on(leader, "lax", (0, 1))
    assert value(scrape(leader), "under_min_isr_partitions") == 0
    assert cluster.brokers[1].stop() == 0
    eventually(lambda: value(scrape(leader), "under_min_isr_partitions") == 1)
    write(leader.address, "lax", [b"lost"])
    assert leader.stop() == 0

    behind = cluster.start(1)
    eventually(lambda: placement(behind, "strict").leader_id == 1)
    assert value(scrape(behind), "lossy_election_timestamp_seconds") == 0
    elect_uncleanly(behind, "lax")
    assert began < value(scrape(behind), "lossy_election_timestamp_seconds") <= time.time()
