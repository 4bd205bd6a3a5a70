"""A rolling restart, as the manual has it, under every kind of client."""

from tests.faults.cluster.load import under_load
from tests.faults.cluster.networks import loopback
from tests.faults.cluster.site import NODES
from tests.support.clusters import is_ready


def test_a_rolling_restart_gives_applications_no_error(tmp_path, hot_dir, tally):
    # Were a lease or a lag waited out, no client would make progress in time.
    settings = {"lease_time": "10m", "replica_lag_time": "10m"}
    with under_load(loopback, tmp_path / "site", hot_dir, **settings) as load:
        for node in NODES:
            load.site.stop(node)
            load.site.start(node)
            load.wait_for(lambda node=node: is_ready(load.site.brokers[node]), "it is never ready")
        load.require_progress()
        assert load.audit() == []
        counts = load.counts()
    assert "aborts that the client forced" not in counts
    tally(**counts)
