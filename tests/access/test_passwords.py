import asyncio

from headrace_broker.access.passwords import Passwords
from headrace_broker.access.scram import Mechanism, ScramCredential

KEYS = ScramCredential.of(
    Mechanism.SHA256, b"salt", 1, Mechanism.SHA256.salted(b"right", b"salt", 1)
)


async def test_hanging_up_does_not_make_guessing_quicker():
    async def work(job):
        await asyncio.sleep(0)
        return job()

    async def is_answered_at_once(password, host):
        trying = asyncio.create_task(passwords.verify(KEYS, password, user="ada", host=host))
        await asyncio.sleep(0)
        return not trying.cancel()

    passwords = Passwords(work)
    assert await passwords.verify(KEYS, b"right", user="ada", host="home")
    assert not await is_answered_at_once(b"wrong", "guesser")
    assert not await is_answered_at_once(b"right", "guesser")
    assert await is_answered_at_once(b"right", "office")
    assert await passwords.verify(KEYS, b"right", user="ada", host="guesser")
