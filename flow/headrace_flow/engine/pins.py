"""Keeping a run for good: its contents in the store, and its rows on the broker."""

from contextlib import suppress

from headrace.errors import Error, SnapshotUnavailable, TopicNotFound
from headrace_flow.definition.graph import expand
from headrace_flow.engine.topics import Topics
from headrace_flow.errors import NotFound
from headrace_flow.store.store import Store


def pin(store: Store, id: int) -> None:
    """If its rows cannot be pinned this raises, and its contents are pinned all the same."""
    with store.index.transaction():
        if store.runs.get(id).expired:
            raise NotFound(f"run {id} has expired, so there is nothing left to pin")
        store.runs.pin(id, pinned=True)
        flow, records = store.runs.flow(id), store.runs.steps(id)
        for name, node in expand(flow).items():  # One step's TTL may have run out before the rest.
            store.runs.use(id, (a.id for a in records[name].outputs.values()), node.step.ttl_ms)
    try:
        for rows in flow.topics.values():
            Topics(flow.broker).pin(rows, pinned=True)
    except Error as error:
        error.add_note(f"the code and outputs of run {id} are pinned, but not its rows")
        raise


def unpin(store: Store, id: int) -> None:
    flow = store.runs.flow(id)
    store.runs.pin(id, pinned=False)
    others = [store.runs.flow(run.id) for run in store.runs.pinned()]
    wanted = {rows.name for each in others for rows in each.topics.values()}
    for rows in flow.topics.values():
        if rows.name not in wanted:
            with suppress(SnapshotUnavailable, TopicNotFound):
                Topics(flow.broker).pin(rows, pinned=False)
