"""The package as users install it: outside the checkout, with nothing but what it declares."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock
from zipfile import ZipFile

import pytest

from headrace_bench.harness.wire import WireConnection
from tests.support.records import batch_of, fetch, produce, values_in

ROOT = Path(__file__).parents[1]
LEFT_OUT = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")
HOT_PATH_TESTS = ("fetch", "fetch_sessions", "large_fetches", "produce")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module", autouse=True)
def _quick_builds():
    with mock.patch.dict(os.environ, MYPYC_OPT_LEVEL="0"):
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("tree") / "source", ignore=LEFT_OUT)


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, source)
    [path] = folder.glob("*.whl")
    return path


def contents(wheel):
    """A compiled module names the folder that it was built in, and RECORD has its hash."""
    with ZipFile(wheel) as archive:
        return {
            each.filename: each.filename.endswith((".so", "RECORD")) or each.CRC
            for each in archive.infolist()
        }


@pytest.mark.timeout(600)
def test_a_git_url_gives_the_same_wheel(source, wheel, tmp_path):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *step)
    url = f"git+file://localhost{source}"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, url)
    assert contents(tmp_path / wheel.name) == contents(wheel)


@pytest.mark.timeout(600)
def test_an_install_serves_loads_exports_and_runs_the_demo(wheel, tmp_path, hot_dir):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python, headrace = tmp_path / "venv/bin/python", tmp_path / "venv/bin/headrace"
    requirement = f"headrace[demo] @ {wheel.as_uri()}"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(*pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement)
    here = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    run(python, ROOT / ".ci/check_wheel.py", **here)

    serve = [headrace, "serve", "--port=0", "--http-port=0", f"--hot-dir={hot_dir}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(serve, text=True, **pipes, **here) as broker:
        try:
            address = broker.stdout.readline().split("Kafka on ")[1].split(",")[0]
            (tmp_path / "in.csv").write_text('"a","b"\n1,"x"\n')
            run(headrace, "load", "t", "in.csv", "--broker", address, **here)
            run(headrace, "export", "t", "out.csv", "--broker", address, **here)
        finally:
            broker.terminate()
        assert "hot path: compiled\n" in broker.stderr.read()
    assert broker.returncode == 0
    assert (tmp_path / "out.csv").read_text() == (tmp_path / "in.csv").read_text()
    assert "held-out flights" in run(headrace, "demo", **here)
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.timeout(600)
def test_the_compiled_broker_passes_the_tests_of_its_hot_path(wheel, tmp_path):
    """mypyc checks types as the code runs, so it can fail where plain Python does not."""
    with ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    files = [f"tests/broker/test_{name}.py" for name in HOT_PATH_TESTS]
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path / 'tests'}", *files]
    run(*command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})


def test_an_install_with_no_compiler_serves_and_says_that_it_is_slow(source, tmp_path, start):
    clean = shutil.copytree(source, tmp_path / "source", ignore=LEFT_OUT)
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target"]
    run(*install, site := tmp_path / "site", clean, env=os.environ | {"CC": "no-such-compiler"})
    assert not list(site.rglob("*.so"))
    with mock.patch.dict(os.environ, PYTHONPATH=str(site)):
        broker = start()
    assert "hot path: plain Python" in broker.log
    with WireConnection(broker.address) as wire:
        wire.create_topic("t", 1)
        produce(wire, "t", batch_of(b"a"))
        assert values_in(fetch(wire, "t", 0).records) == [b"a"]
