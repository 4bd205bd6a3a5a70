"""A topic that `send_table` creates keeps its data, unless the operator has set a retention."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import headrace
from headrace_broker.access.acls import Op, Resource
from tests.support.access import GUARDED, ROOT, acl, add_root, grant, logged_in, new_user
from tests.support.tables import numbered, publish, read_table

WEEK_MS = "604800000"


def retention_ms(broker, topic, **options):
    return headrace.Admin(broker.address, **options).describe_topic(topic).config["retention.ms"]


def test_only_a_topic_that_send_table_creates_keeps_its_data(broker, topic):
    with headrace.Producer(broker.address) as producer:
        producer.send(f"{topic}-records", b"one")
        headrace.Admin(broker.address).create_topic(f"{topic}-made")
        for name in (topic, f"{topic}-made"):
            producer.send_table(name, numbered(3))
    found = [retention_ms(broker, topic + kind) for kind in ("", "-records", "-made")]
    assert found == ["-1", WEEK_MS, WEEK_MS]


@pytest.mark.parametrize("setting", [{"retention_time": "7d"}, {"retention_size": "off"}])
def test_an_operators_retention_applies_even_if_it_equals_the_default(start, setting):
    publish(broker := start(**setting), "t", numbered(3))
    assert retention_ms(broker, "t") == WEEK_MS


def test_no_topic_is_created_where_the_broker_creates_none(start):
    broker = start(auto_create_topics=False)
    with pytest.raises(headrace.TopicNotFound):
        publish(broker, "t", numbered(3))
    assert headrace.Admin(broker.address).list_topics() == []


def test_producers_that_race_on_several_shards_share_one_topic_that_keeps_its_data(start):
    broker = start(shards=2, num_partitions=3, hot_size="16MiB")
    with ThreadPoolExecutor(6) as threads:
        list(threads.map(lambda n: publish(broker, "t", numbered(1, n)), range(6)))
    topic = headrace.Admin(broker.address).describe_topic("t")
    assert (topic.config["retention.ms"], len(topic.partitions)) == ("-1", 3)
    assert sorted(read_table(broker, "t")["id"].to_pylist()) == list(range(6))


def test_the_rights_to_create_and_write_are_needed_and_enough(start, tmp_path):
    add_root(tmp_path / "broker")
    broker = start(**GUARDED)
    with logged_in(broker.address, ROOT) as root:
        user = new_user(root)
        grant(root, acl(user.user, Op.WRITE, Resource.TOPIC, "t"))
        with headrace.Producer(broker.address, credentials=user) as producer:
            with pytest.raises(headrace.AccessDenied, match="no right to create"):
                producer.send_table("t", numbered(3))
            grant(root, acl(user.user, Op.CREATE, Resource.TOPIC, "t"))
            producer.send_table("t", numbered(3))
    assert retention_ms(broker, "t", credentials=ROOT) == "-1"
