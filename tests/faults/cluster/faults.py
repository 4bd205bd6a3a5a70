"""What is done to a cluster. Each fault lasts as long as its block, and is then mended.

None breaks the terms of the promise: at most one broker at a time is without what it acknowledged.
"""

import time
from contextlib import ExitStack, contextmanager

import headrace
from tests.faults.cluster.networks import HUB, dropping
from tests.faults.cluster.site import NODES, at_once
from tests.support.clusters import paused, wipe_hot_tier
from tests.support.etcd_backups import restore


@contextmanager
def kill(site, node, rng):
    site.kill(node)
    yield
    site.start(node)


@contextmanager
def clean_restart(site, node, rng):
    site.stop(node)
    yield
    site.start(node)


@contextmanager
def wipe(site, node, rng):
    """Yield how many bytes were in the hot tier alone."""
    broker = site.brokers[node]
    site.stall_file(node).touch()
    time.sleep(rng.uniform(0.3, 0.7))
    unspilled_bytes = broker.report()["unspilled_bytes"]
    site.kill(node)
    wipe_hot_tier(broker)
    site.stall_file(node).unlink()
    yield unspilled_bytes
    site.start(node)


def pause(site, node, rng):
    return paused(site.brokers[node])


@contextmanager
def etcd_restart(site, node, rng):
    site.etcd.kill()
    yield
    site.etcd.restart()


def store_restored(site, node, rng):
    return _replace_store(site, rng.choice(site.backups), rng)


def store_lost(site, node, rng):
    return _replace_store(site, None, rng)


@contextmanager
def _replace_store(site, backup, rng):
    """The brokers stop by themselves, and are started with `--recover` in any order."""
    site.back_up()
    with headrace.Admin(site.address) as admin:  # So that the newest backup lacks something too.
        admin.alter_topic("kept", config={"retention.ms": rng.randrange(10**9, 10**10)})
    restore(site.etcd, backup)
    at_once(site.await_halt, NODES)
    yield
    for node in rng.sample(NODES, len(NODES)):
        site.start(node, recover=True)


def cut_from_etcd(site, node, rng):
    return _cut(site, node, {node: [_ETCD]})


def cut_between(site, node, others):
    return _cut(site, node, _between(site, node, others))


def cut_from_brokers(site, node, rng):
    return cut_between(site, node, _others(node))


def cut_from_one_broker(site, node, rng):
    return cut_between(site, node, [rng.choice(_others(node))])


def cut_one_way(site, node, rng):
    """It cannot call the others, or they cannot call it, or it hears nothing that they send."""
    host, port, others = site.places[node].host, site.places[node].ports[2], _others(node)
    ways = [
        {other: [f"ip saddr {host} tcp dport {port}"] for other in others},
        {node: [f"tcp dport {port}"]},
        {node: _between(site, node, others)[node]},
    ]
    return _cut(site, node, rng.choice(ways))


def cut_from_all_but_clients(site, node, rng):
    matches = _between(site, node, _others(node))
    return _cut(site, node, matches | {node: [*matches[node], _ETCD]})


ANYWHERE = (kill, pause, wipe, clean_restart, etcd_restart)
OF_THE_STORE = (store_restored, store_lost)
IN_NAMESPACES = (
    cut_from_etcd,
    cut_from_brokers,
    cut_from_one_broker,
    cut_one_way,
    cut_from_all_but_clients,
)
_ETCD = f"ip saddr {HUB} tcp sport 2379"


def _others(node):
    return [each for each in NODES if each != node]


def _between(site, node, others):
    def sent_by(each):
        return f"ip saddr {site.places[each].host}"

    return {node: list(map(sent_by, others))} | {other: [sent_by(node)] for other in others}


@contextmanager
def _cut(site, victim, matches):
    with ExitStack() as stack:
        for node, some in matches.items():
            stack.enter_context(dropping(site.places[node], f"around{victim}", *some))
        yield
