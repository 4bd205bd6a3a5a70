"""Every row once, equal steps and exact resume, under any combination of a stream's options.

Each token of each document is a number of its own, so a batch shows exactly what it holds.
"""

import json
from collections import Counter
from itertools import chain, islice
from random import Random

import pyarrow as pa
import pytest

import headrace
from tests.support.events import produce_json
from tests.support.reference import stable_hash
from tests.support.tables import publish

EOS, LENGTH, STRIDE = 1, 7, 100
SIZES = {"big": 260, "small": 45}


def make_rows(first, count):
    random = Random(first)
    return [
        {
            "id": id,
            "user": f"user-{random.randrange(40)}",
            "click": random.randrange(2),
            "tokens": list(range(STRIDE * id, STRIDE * id + random.choice([0, 1, 2, 5, 9, 23]))),
        }
        for id in range(first, first + count)
    ]


ROWS = {"big": make_rows(1, SIZES["big"]), "small": make_rows(1000, SIZES["small"])}
SCHEMA = pa.Table.from_pylist(ROWS["big"]).schema


def write(broker, topic, rows, decode):
    """Write events, or tables of a few rows, some of which make runs."""
    if decode:
        produce_json(broker, topic, rows, partition=lambda number: number % 3)
        return
    tables = [pa.Table.from_pylist(rows[at : at + 6], SCHEMA) for at in range(0, len(rows), 6)]
    publish(broker, topic, *tables[:20], partition=0)
    publish(broker, topic, *tables[20:])


@pytest.fixture(scope="module")
def address(broker):
    with headrace.Admin(broker.address) as admin:
        for name, rows in ROWS.items():
            for decode in (None, "json"):
                admin.create_topic(f"{name}-{decode}", partitions=3)
                write(broker, f"{name}-{decode}", rows, decode)
    return broker.address


def draw_choice(random):
    """Return some of the arguments that choose rows."""
    given = {
        "decode": "json",
        "filters": [("id", "not in", list(range(0, 2000, 5)))],
        "split": ("user", 0.1, 0.8),
        "sample": random.choice([0.7, {"click": {0: 0.4}}]),
        "since": "1h",
    }
    return {"seed": random.randrange(9)} | {k: v for k, v in given.items() if random.random() < 0.4}


def draw_form(random):
    forms = [{"lists": "offsets"}, {"lists": "padded"}, {"format": "arrow"}, {"columns": ["id"]}]
    packs = [{"pack": headrace.Pack("tokens", LENGTH, eos)} for eos in (EOS, None)]
    packs.append(packs[0] | {"format": "arrow"})
    return random.choice([*forms, *packs]) | {
        "shuffle": random.random() < 0.7,
        "shuffle_memory": random.choice([None, 3000, 20_000]),
        "transport": random.choice(["local", "network"]),
    }


def chosen(address, topic, rows, choice):
    """Return the rows that a choice keeps. Only the sample's draws come from Headrace."""
    if "sample" in choice:
        alone = {name: choice.get(name) for name in ("decode", "sample", "seed")}
        drawn = set(headrace.read_table(address, topic, **alone)["id"].to_pylist())
        rows = [row for row in rows if row["id"] in drawn]
    if "filters" in choice:
        rows = [row for row in rows if row["id"] % 5]
    if "split" in choice:
        rows = [row for row in rows if 0.1 <= stable_hash(row["user"]) < 0.8]
    return rows


def units_of(rows, pack):
    """Return the ids of some rows or, if they are packed, their tokens with each eos as -id."""
    if not pack:
        return [row["id"] for row in rows]
    ends = [[-row["id"]] * bool(pack.eos and row["tokens"]) for row in rows]
    return [token for row, end in zip(rows, ends, strict=True) for token in row["tokens"] + end]


def rows_in(batch, options):
    """Return a batch's rows as lists of units, after checking what else it holds."""
    if isinstance(batch, pa.RecordBatch):
        batch = batch.to_pydict()
    if "pack" not in options:
        ids = [int(id) for id in batch["id"]]
        if lists := options.get("lists"):
            values, sizes = batch["tokens"]
            by_id = {row["id"]: row["tokens"] for row in chain(*ROWS.values())}
            for at, id in enumerate(ids):
                found = (
                    values[at, : sizes[at]]
                    if lists == "padded"
                    else values[slice(*sizes[at : at + 2])]
                )
                assert found.tolist() == by_id[id]
        return [[id] for id in ids]
    rows = [list(map(int, row)) for row in batch["tokens"]]
    for row, positions in zip(rows, batch["position_ids"], strict=True):
        assert (len(row), positions[0]) == (LENGTH, 0)
        for at in range(1, LENGTH):
            goes_on = row[at] in (row[at - 1] + 1, EOS) and row[at] % STRIDE
            # A following stream may carry the end of a document over, even if that is just its eos.
            if row[at] != EOS or "follow" not in options:
                assert positions[at] == (positions[at - 1] + 1 if goes_on else 0)
    return rows


def without_eos(units):
    return [unit for unit in units if unit > 0 and unit != EOS]


def run_job(open_stream, options, shape, state, steps):
    """Run every rank for some steps. Return each rank's batches, and the state after them."""
    ranks, states = [], []
    for rank in range(shape["world_size"]):
        with open_stream(rank=rank, **shape) as stream:
            if state:
                stream.load_state_dict(json.loads(json.dumps(state)))
            states.append(stream.state_dict())
            ranks.append([])
            for batch in islice(stream, steps):
                ranks[-1].append(rows_in(batch, options))
                states[-1] = stream.state_dict()
    sizes = [list(map(len, batches)) for batches in ranks]
    assert all(0 < size <= shape["batch_size"] for size in chain(*sizes))
    if not options.get("uneven"):
        assert len(set(map(len, ranks))) == 1
        assert all(each == states[0] for each in states)
    return ranks, states[max(range(len(ranks)), key=lambda rank: len(ranks[rank]))]


def draw_shape(random):
    return {"world_size": random.randint(1, 3), "batch_size": random.randint(2, 5)}


def run_with_restarts(random, open_stream, options, state=None):
    """Finish an epoch through changes of shape, and return every row that was delivered."""
    rows = []
    for steps in (random.randint(0, 2), random.randint(1, 2), None):
        shape, before = draw_shape(random), state
        ranks, state = run_job(open_stream, options, shape, before, steps)
        rows += chain(*chain(*ranks))
    if len(ranks[0]) > 1:
        _, middle = run_job(open_stream, options, shape, before, at := len(ranks[0]) // 2)
        rest, _ = run_job(open_stream, options, shape, middle, None)
        assert rest == [batches[at:] for batches in ranks]
    return rows


@pytest.mark.parametrize("seed", range(24))
def test_an_epoch_has_every_row_once_through_restarts(address, seed):
    random = Random(seed)
    options = (choice := draw_choice(random)) | draw_form(random)
    options["uneven"] = random.random() < 0.3
    topic, pack = f"big-{choice.get('decode')}", options.get("pack")

    def open_stream(**more):
        return headrace.Stream(address, topic, snapshot=f"epoch-{seed}", **options | more)

    rows = run_with_restarts(random, open_stream, options)
    wanted, found = units_of(chosen(address, topic, ROWS["big"], choice), pack), list(chain(*rows))
    with open_stream(batch_size=1) as stream:
        assert stream.num_rows == len(rows)
        assert stream.leftover_tokens == len(wanted) - len(found) < (LENGTH if pack else 1)
    if pack:
        wanted, found = without_eos(wanted), without_eos(found)
    assert Counter(found) <= Counter(wanted)


@pytest.mark.parametrize("seed", range(12))
def test_a_mix_gives_each_share_and_repeats_nothing_before_a_pass_ends(address, seed):
    random = Random(seed)
    options = (choice := draw_choice(random)) | draw_form(random)
    names, pack = {f"{name}-{choice.get('decode')}": name for name in ROWS}, options.get("pack")
    weights, epoch_rows = dict(zip(names, (0.25, 0.75), strict=True)), random.choice([60, 200])

    def open_stream(**more):
        given = {"snapshot": f"mix-{seed}", "epoch_rows": epoch_rows} | options | more
        return headrace.Stream(address, weights, **given)

    with open_stream(batch_size=1) as stream:
        rows = [rows_in(batch, options)[0] for batch in stream]
        state = stream.state_dict()
    rows += run_with_restarts(random, open_stream, options, state)
    assert len(rows) == 2 * epoch_rows
    for topic, name in names.items():
        every = units_of(chosen(address, topic, ROWS[name], choice), pack)
        ours = [
            row for row in rows if {*every} & {*without_eos(row)} or (not pack and row[0] in every)
        ]
        assert len(ours) == 2 * epoch_rows * weights[topic]
        given = Counter(chain(*ours))
        passes = given.total() // len(every)
        counts = {given[unit] for unit in (without_eos(every) if pack else every)}
        assert counts <= {passes, passes + 1}


@pytest.mark.parametrize("seed", range(10))
def test_a_following_job_gets_every_row_once_through_restarts(broker, topic, seed):
    random = Random(seed)
    options = (choice := draw_choice(random)) | draw_form(random)
    options |= {"follow": True, "idle_timeout": 0, "snapshot": "job", "drop_last": True}
    headrace.Admin(broker.address).create_topic(topic, partitions=3)

    def open_stream(**more):
        return headrace.Stream(broker.address, topic, **options | more)

    rows, state = [], None
    for start, end in ((0, 100), (100, 110), (110, 260)):
        write(broker, topic, ROWS["big"][start:end], choice.get("decode"))
        steps = {0: 2, 100: 1, 110: 3}[start]
        ranks, state = run_job(open_stream, options, draw_shape(random), state, steps)
        rows += chain(*chain(*ranks))
    ranks, _ = run_job(open_stream, options, {"world_size": 1, "batch_size": 1}, state, None)
    found, pack = list(chain(*rows, *chain(*ranks[0]))), options.get("pack")
    wanted = units_of(chosen(broker.address, topic, ROWS["big"], choice), pack)
    assert 0 <= len(wanted) - len(found) < (LENGTH if pack else 1)
    if pack:
        wanted, found = without_eos(wanted), without_eos(found)
    assert Counter(found) <= Counter(wanted)
