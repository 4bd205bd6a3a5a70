"""An upload that is slow or throttled is allowed to finish."""

from concurrent.futures import ThreadPoolExecutor

from headrace.units import MIB
from headrace_bench.harness.seaweed import ACCESS_KEY, SECRET_KEY
from headrace_flow.contents import digest_of
from headrace_flow.store import backends
from tests.objects.bucket_broker import files, fill
from tests.support.commands import eventually
from tests.support.s3_proxy import SLOW_DOWN, s3_proxy


def test_a_brokers_and_a_flows_uploads_may_take_longer_than_a_silent_server_is_given(
    start, shelf, seaweed, tmp_path, monkeypatch
):
    """One test for both, so that the 21 seconds are spent once."""
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
    with s3_proxy(seaweed.address) as proxy, ThreadPoolExecutor() as threads:
        proxy.upload_s = 21
        location = backends.Location(f"{shelf.settings['object_store']}/flow", proxy.endpoint)

        def store_and_read(size_bytes):
            (path := tmp_path / str(size_bytes)).write_bytes(bytes(size_bytes))
            copy = backends.upload(location, digest_of(path), path, writer="0")
            return len(b"".join(backends.read(copy)))

        sizes = threads.map(store_and_read, [MIB, 17 * MIB])  # In one request, and in parts.
        fill(broker := start(object_endpoint=proxy.endpoint))
        eventually(lambda: files(broker, ".remote") or "will be tried again" in broker.log)
        assert "will be tried again" not in broker.log
        assert list(sizes) == [MIB, 17 * MIB]
        broker.kill()


def test_a_throttled_part_is_sent_again_without_failing_its_segment(start, seaweed):
    with s3_proxy(seaweed.address) as proxy:
        refusals = iter([SLOW_DOWN] * 4)
        proxy.refusal_of = lambda request: next(refusals, None) if request.size_bytes else None
        fill(broker := start(object_endpoint=proxy.endpoint))
        eventually(lambda: files(broker, ".remote"))
        assert "will be tried again" not in broker.log
        broker.kill()
