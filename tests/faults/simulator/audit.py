"""Holding a recovered broker to what it had promised. What it finds starts the next history."""

from dataclasses import dataclass

from headrace.records.batch import read_pairs, read_records, split_batches
from headrace_broker.errors import ApiError, Code
from headrace_broker.log.aborts import Aborts
from headrace_broker.metadata.topics import INTERNAL
from tests.faults.simulator.history import Commit, History, Life, Record
from tests.faults.simulator.workload import GROUP, MEMBERS, READ, TRANSACTIONAL_IDS


@dataclass(frozen=True)
class Promises:
    history: History
    moment: float
    """Of the crash. What clients were told after it, they were not."""
    kept: float
    """What was acknowledged by then must have survived."""
    starts: dict
    """By partition, how far retention had gone."""
    stored_members: bool
    """A group that cannot be written is answered all the same."""
    audited: bool = False
    """Whether an audit may have begun, and so have fenced the producers."""
    ambiguous_tear: bool = False
    """Whether the journal's torn entry could also be a flipped bit, which counts as a loss."""

    @property
    def allows_fencing(self):
        return self.kept < self.moment or self.audited or self.ambiguous_tear


class Audit:
    def __init__(self, node, promises):
        self.node, self.promises, self.history = node, promises, promises.history
        self.found = History()

    async def run(self):
        retried = await self._finish_transactions()
        self._check_topics()
        await self.node.storage.flush()
        logs = {}
        for name, topic in self.node.topics.by_name.items():
            for partition in topic.partitions if name not in INTERNAL else ():
                logs[name, partition.index] = (partition, await _read_committed(partition))
        committed = self._committed(logs, retried)
        for where, (partition, visible) in logs.items():
            self._check_log(where, partition, visible, committed)
            self._check_start(where, partition)
        self._check_offsets()
        self._check_members()
        return self.found

    async def _finish_transactions(self):
        """Go on as the producers would, and return the transactions that that commits."""
        transactions, moment, retried = self.node.transactions, self.promises.moment, set()
        known = [producer for producer, given in self.history.producers if given <= moment]
        for each in self.history.transactions:
            if each.ready <= moment < each.over:
                try:
                    await transactions.end(each.id, each.producer, commit=True)
                    retried.add(each)
                except ApiError as refusal:
                    fenced = refusal.code in (
                        Code.PRODUCER_FENCED,
                        Code.INVALID_PRODUCER_ID_MAPPING,
                    )
                    if not (fenced and self.promises.allows_fencing):
                        raise
        fresh = [
            await transactions.init(id, 1000, None)
            for id in TRANSACTIONAL_IDS
            if transactions.get(id)
        ]
        fresh.append((await self.node.producer_ids.next(), 0))
        for id, epoch in fresh:
            assert all(id != old or epoch > its for old, its in known), "an epoch came again"
        self.found.producers = [(each, 0) for each in dict(sorted([*known, *fresh])).items()]
        return retried

    def _check_topics(self):
        topics, moment = sorted(self.node.topics.by_name.keys() - INTERNAL), self.promises.moment
        self.found.topics = _check_lives(topics, self.history.topics, moment, moment)

    def _check_members(self):
        group = self.node.groups.coordinator.groups.get(MEMBERS)
        kept = self.promises.kept if self.promises.stored_members else -1
        members = _check_lives(
            group.members if group else (), self.history.members, kept, self.promises.moment
        )
        self.found.members = {id: Life(doomed=0) for id in members}

    def _committed(self, logs, retried):
        """Return the transactions of which anything shows, or that were said to be committed."""
        committed = retried | {
            each for each in self.history.transactions if each.committed <= self.promises.moment
        }
        serials = {id: self._offset_of(id) for id in TRANSACTIONAL_IDS}
        for each in self.history.transactions:
            shown = (
                self.history.records[where][offset].value == logs[where][1].get(offset, (0, 0))[1]
                for where, offset in each.records
                if where in logs
            )
            if any(shown) or serials[each.id].serial == each.serial:
                committed.add(each)
        for each in committed:
            assert each.ready <= self.promises.moment, "a transaction that was not committed shows"
            assert serials[each.id].serial >= each.serial, "a transaction lacks its offsets"
        for id, found in serials.items():
            earlier = [each.serial for each in self.history.commits[id]] or [0]
            assert found.serial in {*earlier, *(each.serial for each in committed)}
            self.found.commits[id] = [found]
        return committed

    def _check_log(self, where, partition, visible, committed):
        written, promises = self.history.records[where], self.promises
        for offset, pair in visible.items():
            record = written.get(offset)
            assert record, f"{where} has a record at {offset} that was never written"
            assert pair == (record.key, record.value), f"{where} has a stale record at {offset}"
            self.found.records[where][offset] = Record(*pair, acked=0)
        last_of_key = {key: offset for offset, (key, _) in visible.items()}
        last_batches, gap = {}, False
        for offset, record in written.items():
            replaced = partition.config.compact and last_of_key.get(record.key, -1) > offset
            if offset < partition.log_start_offset:
                continue
            if offset in visible or replaced:
                assert not gap, f"{where} has a hole before {offset}"
                if record.header:
                    last_batches[record.header.producer_id] = (record.header, offset)
            elif record.transaction:
                assert record.transaction not in committed, f"a transaction is torn at {offset}"
            else:
                gap = True
                assert record.acked > promises.kept, f"{where} lost promised offset {offset}"
                if record.acked <= promises.moment:
                    epoch = self.history.leader_epochs.get(where, 0)
                    assert partition.leader_epoch > epoch, "consumers cannot tell of a loss"
        for header, offset in last_batches.values():
            assert partition.producers.check(header) == offset, "a retry would be appended"
        self.found.leader_epochs[where] = partition.leader_epoch

    def _check_start(self, where, partition):
        moment = self.promises.moment
        trims = [(offset, life) for at, offset, life in self.history.trims if at == where]
        least = max((offset for offset, life in trims if life.ended <= moment), default=0)
        most = max((offset for offset, life in trims if life.doomed <= moment), default=0)
        most = max(most, self.promises.starts.get(where, 0))
        assert least <= partition.log_start_offset, "deleted records are back"
        assert partition.log_start_offset <= min(most, partition.end_offset), "too much was deleted"
        self.found.trims.append((where, least, Life(0, 0, 0)))
        self.found.trims.append((where, partition.log_start_offset, Life(doomed=0)))

    def _offset_of(self, group_id):
        if (found := self.node.groups.offsets(group_id).get(READ)) is None:
            return Commit(0, 0, 0)
        end_offset = self.node.topics.named(READ[0]).partition(READ[1]).end_offset
        assert found.offset <= end_offset, "a group would skip new records"
        return Commit(int(found.metadata), found.offset, 0)

    def _check_offsets(self):
        found, commits = self._offset_of(GROUP), self.history.commits[GROUP]
        promised = (each.serial for each in commits if each.acked <= self.promises.kept)
        assert found.serial >= max(promised, default=0), "a promised commit is lost"
        offset = ({0: 0} | {each.serial: each.offset for each in commits})[found.serial]
        rewound = found.offset < offset and self.promises.kept < self.promises.moment
        assert found.offset == offset or rewound, "a group has an offset that it never committed"
        self.found.commits[GROUP] = [found]


def _check_lives(alive, lives, kept, moment):
    assert lives.keys() >= set(alive)
    for name, life in lives.items():
        if life.began <= kept and life.doomed > moment:
            assert name in alive, f"{name} is lost"
        if life.ended <= kept:
            assert name not in alive, f"{name} is back"
    return {name: Life(began=0) for name in alive}


async def _read_committed(partition):
    """Return each key and value by its offset."""
    assert partition.last_stable_offset == partition.end_offset, "a transaction hangs"
    visible, offset = {}, partition.log_start_offset
    aborts = Aborts(partition.aborted(offset, partition.end_offset))
    while offset < partition.end_offset:
        batches = await partition.read(offset, max_bytes=2**20)
        for header, batch in split_batches(batches.data):
            if aborts.has_committed_records(header):
                offsets = (record.offset for record in read_records(header, batch))
                visible |= dict(zip(offsets, read_pairs(header, batch), strict=True))
        offset = batches.end_offset
    return {at: pair for at, pair in visible.items() if at >= partition.log_start_offset}
