import pytest

from headrace.records.batch import read_header
from headrace_broker.errors import ApiError
from headrace_broker.log.producers import EXPIRY_MS, MAX_PRODUCERS, ProducerStates
from tests.support.records import batch_of


def header(sequence, count=1, epoch=0):
    values = [b""] * count
    return read_header(
        batch_of(*values, producer_id=1, producer_epoch=epoch, base_sequence=sequence)
    )


def refusal(producers, batch):
    with pytest.raises(ApiError) as caught:
        producers.check(batch)
    return caught.value.code


def test_the_last_five_batches_are_remembered_through_encoding():
    producers = ProducerStates()
    for sequence in range(6):
        producers.record(header(sequence), 100 + sequence)
    producers = ProducerStates.decode(producers.encode())
    assert [producers.check(header(n)) for n in range(1, 7)] == [101, 102, 103, 104, 105, None]
    assert refusal(producers, header(0)) == refusal(producers, header(7)) == 45


def test_a_new_epoch_starts_at_zero_and_fences_the_old():
    producers = ProducerStates()
    producers.record(header(5, epoch=1), 0)
    assert refusal(producers, header(6, epoch=0)) == 47
    assert refusal(producers, header(6, epoch=2)) == 45
    assert producers.check(header(0, epoch=2)) is None


def test_sequences_wrap():
    producers = ProducerStates()
    producers.record(header(2**31 - 2, count=3), 0)
    assert producers.check(header(1)) is None


def test_a_first_batch_that_was_not_stored_cannot_be_overtaken():
    producers = ProducerStates()
    assert producers.check(header(40)) is None
    assert refusal(producers, header(41)) == 45
    assert producers.check(header(40)) is None


def test_an_idle_producer_is_forgotten():
    producers = ProducerStates()
    producers.record(header(0), 0)
    producers.expire(now_ms=5)
    producers = ProducerStates.decode(producers.encode())
    producers.expire(now_ms=EXPIRY_MS)
    assert producers.check(header(0)) == 0
    producers.expire(now_ms=EXPIRY_MS + 5)
    assert producers.encode() == b""


def test_a_follower_remembers_no_more_producers_than_a_leader():
    producers, first = ProducerStates(), header(0)
    for id in range(MAX_PRODUCERS + 10):
        producers.record(first._replace(producer_id=id), id)
    assert sorted(producers.last_batches()) == list(range(10, MAX_PRODUCERS + 10))
