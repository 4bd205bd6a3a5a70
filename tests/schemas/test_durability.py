"""The registry in a cluster, and through a backup, a move to etcd and a recovery."""

from concurrent.futures import ThreadPoolExecutor

from headrace_bench.harness.cluster import HeadraceCluster
from headrace_bench.harness.headrace import Headrace
from tests.support.commands import eventually, succeeds
from tests.support.etcd_backups import restore
from tests.support.registry import Refused, Rest, record, reference


def contents(rest):
    return [rest.get(path) for path in ("/schemas?deleted=true", "/config", "/config/clicks-value")]


def fill(rest):
    rest.register("place", record("city", name="Place"))
    text = record({"name": "at", "type": "Place"})
    rest.register("clicks-value", text, references=[reference("Place", "place")])
    rest.register("old", '"int"')
    rest("DELETE", "/subjects/old")
    rest("PUT", "/config", {"compatibility": "FULL"})
    rest("PUT", "/config/clicks-value", {"compatibility": "NONE"})
    return contents(rest)


def test_a_restore_has_the_schemas_and_gives_out_no_id_of_the_time_since(start, tmp_path):
    broker = start()
    before = fill(rest := Rest(broker))
    succeeds("backup", tmp_path / "b.tar", "--broker", broker.address)
    forgotten = rest.register("later", '"long"')
    succeeds("restore", tmp_path / "b.tar", tmp_path / "restored/data")
    restored = Rest(start("restored"))
    assert contents(restored) == before
    assert restored.register("later", '"string"') > forgotten
    assert restored.answer("GET", f"/schemas/ids/{forgotten}") == 40403


def test_schemas_move_to_a_cluster_work_at_every_broker_and_outlive_its_store(tmp_path, hot_dir):
    settings = {"hot_dir": hot_dir, "hot_size": "8MiB", "lease_time": "2s"}
    with Headrace(tmp_path / "0", **settings) as single:
        before = fill(Rest(single))
    with HeadraceCluster(tmp_path, 0, **settings) as cluster:
        rests = [Rest(cluster.start(node_id)) for node_id in range(2)]
        assert contents(rests[1]) == before

        def register(number):
            here, there = rests[number % 2], rests[1 - number % 2]
            made = here.post("busy", record(f"f{number // 2}"))
            assert there.get(f"/subjects/busy/versions/{made['version']}") == made
            return made["id"], made["version"]

        def compete(number):
            field = {"name": "x", "type": ["int", "string"][number], "default": [0, ""][number]}
            return rests[number].post("place", record("city", field, name="Place"))

        with ThreadPoolExecutor(6) as threads:
            made = list(threads.map(register, range(12)))
            # Each is compatible with the first version, and not with the other.
            assert sum(each == 40901 for each in threads.map(compete, range(2))) == 1
        assert made[::2] == made[1::2]
        assert sorted(made[::2]) == [(4 + n, 1 + n) for n in range(6)]
        erased = rests[0].register("erased", '"long"')
        rests[1].erase("/subjects/erased")
        before = contents(rests[0])

        cluster.etcd.kill()
        assert rests[1].get("/schemas/ids/1")["subject"] == "place"
        assert rests[1].register("place", record("city", name="Place")) == 1
        for broker in cluster.brokers.values():
            broker.kill()
        restore(cluster.etcd, None)
        rests = [Rest(cluster.start(node_id, recover=True)) for node_id in range(2)]
        eventually(lambda: not any(isinstance(r.answer("GET", "/config"), Refused) for r in rests))
        assert contents(rests[1]) == before
        assert rests[0].register("after", '"long"') > erased
