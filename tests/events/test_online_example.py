"""`examples/online`, from Avro events through Quix Streams to a model that keeps learning."""

import re
import subprocess
import sys
import venv
from contextlib import ExitStack
from pathlib import Path

import pytest

import headrace
from tests.support.commands import eventually

EXAMPLE = Path(__file__).parents[2] / "examples" / "online"
QUIX = "quixstreams[avro]==3.28.1"


@pytest.mark.more_clients
@pytest.mark.timeout(600)
def test_late_labels_are_joined_and_each_example_is_learned_once(start, tmp_path):
    # Quix Streams needs an older confluent-kafka than Headrace's client does.
    venv.create(tmp_path / "quix", with_pip=True)
    quix = tmp_path / "quix/bin/python"
    subprocess.run([quix, "-m", "pip", "install", "--quiet", QUIX], check=True)
    broker = start(retention_time="off")
    places = [broker.address, f"http://127.0.0.1:{broker.http_port}/registry"]

    def replay(first_day, last_day):
        command = [sys.executable, EXAMPLE / "replay.py", *places, first_day, last_day]
        return int(re.sub(r"\D", "", subprocess.check_output(command, text=True)))

    def joined():
        topics = headrace.Admin(broker.address).list_topics()
        return sum(p.end_offset for t in topics if t.name == "examples" for p in t.partitions)

    with ExitStack() as stack:

        def run(*command):
            process = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        earlier = replay("1", "2")
        run(quix, EXAMPLE / "join.py", *places)
        eventually(lambda: joined() == earlier, 120)
        learner = run(sys.executable, EXAMPLE / "learn.py", broker.address)
        assert learner.stdout.readline() == f"Trained on {earlier:,} examples.\n"
        total = earlier + replay("3", "4")
        last = next(line for line in learner.stdout if line.startswith(f"{total:,} examples"))
    assert last.endswith(" 0 behind\n")
    assert float(re.search(r"error ([\d.]+)", last)[1]) < 20
