"""The driver's store operations for one attempt: building its `Task`, and checking its outcome."""

from uuid import uuid4

from headrace_flow.definition.model import Flow
from headrace_flow.engine.placement import Placement
from headrace_flow.engine.recipes import Recipe
from headrace_flow.engine.topics import Topics
from headrace_flow.errors import OverQuota
from headrace_flow.processors.interface import Task
from headrace_flow.store.blobs import OWN
from headrace_flow.store.collection import expire
from headrace_flow.store.index import now_ms
from headrace_flow.store.store import Store


def make_task(store: Store, flow: Flow, recipe: Recipe, place: Placement) -> Task:
    """Return a self-contained task for a processor. Raises `headrace.Error` if an input is gone."""
    step, blobs = recipe.node.step, store.blobs
    for rows in recipe.topics.values():
        Topics(flow.broker).ensure_snapshot(rows)
    with store.index.transaction():
        contents = {
            path: blobs.content(id, f"its input {path}" if path else "its code")
            for path, id in recipe.contents.items()
        }
        digests = {file.digest for content in contents.values() for file in content.files}
        copies = {digest: copy for digest in digests if (copy := blobs.copy_of(digest))}
    own = blobs.decode(OWN)
    return Task(
        id=uuid4().hex,
        writer=blobs.ownership.writer(),
        command=recipe.command,
        env=recipe.env,
        contents=contents,
        texts=recipe.texts,
        copies=copies,
        outputs=step.outputs,
        destination=blobs.location,
        fallback=None if blobs.location == own else own,
        needs=step.needs,
        gpu=place.gpu,
        timeout_s=step.timeout_ms and step.timeout_ms / 1000,
    )


def has_moved(store: Store, task: Task, digest: str) -> bool:
    """Say whether a file that a task could not read has been moved since the task was made.

    If not, the store reads the file itself, and raises `Damaged` if it is really lost. The task's
    report alone is not enough to drop the file from the index.
    """
    if store.blobs.copy_of(digest) not in (None, task.copies[digest]):
        return True
    for _ in store.blobs.read(digest):
        pass
    return False


def within_quota(store: Store, project: str) -> None:
    """Raise `OverQuota` if a project is over its quota even after expired runs are released."""
    try:
        store.projects.require_within_quota(project)
    except OverQuota:
        expire(store.index, now_ms=now_ms())
        store.projects.require_within_quota(project)
