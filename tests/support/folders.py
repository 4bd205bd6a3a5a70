"""A small data folder on the model disk, written and read by the real storage code."""

from dataclasses import dataclass, field, replace
from uuid import UUID

from headrace.records import batch as batches
from headrace.records.batch import CONTROL_BIT, TRANSACTIONAL_BIT
from headrace.units import MIB
from headrace_broker.app.data_folder import recover_logs
from headrace_broker.log.config import LogConfig
from headrace_broker.log.damage import DamagedBatch
from headrace_broker.log.logs import LogManager
from headrace_broker.metadata.folder_metadata import LOSS, LocalTopic
from headrace_broker.tiers.layout import FolderLayout
from headrace_broker.tiers.storage import Storage
from headrace_broker.tools.verify.repair import correct_bits, keep_originals, rewrite_logs
from headrace_broker.tools.verify.survey import survey_logs
from tests.faults.simulator.clock import PROMPT_THREADS
from tests.faults.simulator.devices import ROOT, ModelDisk, ModelMemory, ModelMetadata

LAYOUT, HOT, TOPIC = FolderLayout(ROOT), ROOT / "hot", UUID(int=1)
_CONFIG = LogConfig(max_message_bytes=MIB, segment_bytes=MIB, segment_ms=2**60)


def run(coroutine):
    """With threads that answer at once, nothing has to wait for an event loop."""
    try:
        while True:
            assert coroutine.send(None) is None
    except StopIteration as stop:
        return stop.value


@dataclass
class Served:
    """By partition and offset."""

    values: dict = field(default_factory=dict)
    committed: set = field(default_factory=set)
    refused: set = field(default_factory=set)


@dataclass
class Folder:
    """Its slabs are files too, under `HOT`."""

    disk: ModelDisk
    metadata: ModelMetadata
    stopped_cleanly: bool

    def copy(self, disk=None):
        metadata = ModelMetadata(self.metadata.saved)
        return replace(self, disk=disk or self.disk.copy(), metadata=metadata)

    def files(self, folder=ROOT):
        found = {}
        for path in map(folder.joinpath, self.disk.names(folder)):
            found |= {path: self.read(path)} if path.suffix else self.files(path)
        return found

    def named(self, suffix):
        return [path for path in self.files() if path.suffix == suffix]

    def read(self, path):
        return bytes(self.disk.read(path, 0, self.disk.size(path)))

    def put(self, path, data):
        self.disk.write(path, 0, [data])
        self.disk.truncate(path, len(data))
        self.disk.sync(path)

    def flip(self, path, bit):
        data = bytearray(self.read(path))
        data[bit // 8] ^= 1 << bit % 8
        self.put(path, bytes(data))

    def _slabs(self):
        return {path: memoryview(data) for path, data in self.files(HOT).items()}

    def _recover(self, fill=False):
        slabs, at_risk = self._slabs(), not self.stopped_cleanly
        found = recover_logs(self.disk, LAYOUT, self.metadata, slabs, at_risk=at_risk, fill=fill)
        self.stopped_cleanly = True
        self.disk.remove(HOT)
        self.disk.sync(ROOT)
        return found

    def open(self, memory=None):
        recovered = self._recover()
        storage = Storage(
            self.disk,
            memory or ModelMemory(persistent=False),
            LAYOUT,
            recovered.spill,
            PROMPT_THREADS,
            pool_bytes=4 * MIB,
            max_unsynced_s=None,
        )
        logs, [topic] = LogManager(storage, recovered.partitions), self.metadata.topics()
        for index in range(topic.partitions):
            logs.open(TOPIC, index, _CONFIG, topic.leader_epoch)
        return logs

    def serve(self, *, on_a_copy=True):
        """Start, and read everything as a Kafka client would. Raises `StartupError`."""
        served = Served()
        for partition in (self.copy() if on_a_copy else self).open().partitions:
            _consume(partition, served)
        return served

    @property
    def has_recorded_loss(self):
        """Whether the next election will tell consumers that records may be missing."""
        return LOSS[1] in self.metadata.cluster_records(LOSS[0])

    def verify(self):
        clean = self.stopped_cleanly
        return survey_logs(self.disk, LAYOUT, self.metadata, self._slabs(), stopped_cleanly=clean)

    def repair(self):
        if (survey := self.verify()).damage:
            keep_originals(self.disk, survey, LAYOUT.new_removed())
            correct_bits(self.disk, survey)
            rewrite_logs(self.disk, LAYOUT, self.metadata, self._recover(fill=True), survey)


def _consume(partition, served):
    offset, aborting = partition.log_start_offset, set()
    aborted = sorted(partition.aborted(offset, partition.end_offset), key=lambda a: a.first_offset)
    while offset < partition.end_offset:
        try:
            read = run(partition.read(offset, max_bytes=MIB))
        except DamagedBatch as error:
            served.refused |= {(partition.index, n) for n in range(offset, error.damage.end_offset)}
            offset = error.damage.end_offset
            continue
        assert read.end_offset > offset
        for header, batch in batches.split_batches(read.data):
            while aborted and aborted[0].first_offset < header.end_offset:
                aborting.add(aborted.pop(0).producer_id)
            if header.attributes & CONTROL_BIT:
                aborting -= set() if batches.marker_commits(header, batch) else {header.producer_id}
                continue
            for record in batches.read_records(header, batch):
                served.values[place := (partition.index, record.offset)] = bytes(record.value)
                if (
                    header.producer_id not in aborting
                    and record.offset < partition.last_stable_offset
                ):
                    served.committed.add(place)
        offset = read.end_offset


class Writer:
    """A broker's first run."""

    def __init__(self, partitions=1):
        self._folder = Folder(ModelDisk(), ModelMetadata(b""), True)
        self._folder.metadata.add_topic(LocalTopic(TOPIC, "t", partitions, {}, 0))
        self._memory = ModelMemory(persistent=False)
        self.logs = self._folder.open(self._memory)
        self.logs.storage.space._refill = lambda: None
        self.partitions = list(self.logs.partitions)
        self.batches = []
        """Each one's partition, offsets and bytes."""

    def _append(self, index, write):
        while run(self.logs.storage.allocate()):
            pass
        partition = self.partitions[index]
        offset = partition.end_offset
        write(partition)
        data = bytes(run(partition.read(offset, max_bytes=1)).data)
        self.batches.append((index, range(offset, partition.end_offset), data))

    def write(self, *values, partition=0, producer=None):
        fields = {"attributes": TRANSACTIONAL_BIT, "producer_id": producer, "producer_epoch": 0}
        batch = batches.build_batch(values, timestamp=1, **fields if producer else {})
        self._append(partition, lambda each: each.append_own(batch))

    def end(self, producer, *, commit, partition=0):
        self._append(partition, lambda each: each.end_transaction(producer, 0, commit=commit))

    def roll(self, partition=0):
        if self.partitions[partition].segments[-1].summary.size_bytes:
            self.partitions[partition].roll()

    def spill(self):
        (migrator := self.logs.storage.migrator).when_spilled(lambda: None)
        run(migrator.spill_round())
        run(self.logs.tidy(now_ms=0))

    def stop(self):
        self.spill()
        run(self.logs.checkpoint())
        return self._folder.copy()

    def kill(self):
        folder = replace(self._folder.copy(), stopped_cleanly=False)
        folder.disk.make_folder(HOT)
        for name, slab in self._memory.slabs().items():
            if used := len(bytes(slab[: 128 * 1024]).rstrip(b"\0")):
                folder.put(HOT / name, bytes(slab[: used + 16]))
        folder.disk.sync(HOT)
        folder.disk.sync(ROOT)
        return folder

    def cut_power(self, rng, keep=0):
        disk = self._folder.disk.after_power_cut(rng, keep)
        return replace(self._folder.copy(disk), stopped_cleanly=False)
