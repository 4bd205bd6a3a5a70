"""Pinning a run, so that neither its stored contents nor its topics' snapshots expire."""

from contextlib import suppress

from headrace.errors import Error, SnapshotUnavailable, TopicNotFound
from headrace_flow.definition.graph import expand
from headrace_flow.engine.topics import Topics
from headrace_flow.errors import NotFound
from headrace_flow.store.store import Store


def pin(store: Store, id: int) -> None:
    """Pin a run's contents, and then its snapshots on the broker.

    If a snapshot cannot be pinned this raises, and the contents stay pinned.
    """
    with store.index.transaction():
        if store.runs.get(id).expired:
            raise NotFound(f"run {id} has expired, so there is nothing left to pin")
        store.runs.pin(id, pinned=True)
        flow, records = store.runs.flow(id), store.runs.steps(id)
        # Reference the outputs again: a step with a short TTL may have lost its reference already.
        for name, node in expand(flow).items():
            store.runs.use(id, (a.id for a in records[name].outputs.values()), node.step.ttl_ms)
    try:
        for rows in flow.topics.values():
            Topics(flow.broker).pin(rows, pinned=True)
    except Error as error:
        error.add_note(f"the code and outputs of run {id} are pinned, but not its rows")
        raise


def unpin(store: Store, id: int) -> None:
    """Unpin a run, and those of its snapshots that no other pinned run in the store uses."""
    flow = store.runs.flow(id)
    store.runs.pin(id, pinned=False)
    others = [store.runs.flow(run.id) for run in store.runs.pinned()]
    wanted = {rows.name for each in others for rows in each.topics.values()}
    for rows in flow.topics.values():
        if rows.name not in wanted:
            with suppress(SnapshotUnavailable, TopicNotFound):
                Topics(flow.broker).pin(rows, pinned=False)
