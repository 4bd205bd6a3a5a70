"""The package as users install it: outside the checkout, with nothing but what it declares."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

ROOT = Path(__file__).parents[1]
LEFT_OUT = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return shutil.copytree(ROOT, tmp_path_factory.mktemp("tree") / "source", ignore=LEFT_OUT)


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """Built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, source)
    [path] = folder.glob("*-abi3-*.whl")
    return path


def contents(wheel):
    """The compiled module names the folder that it was built in, and RECORD has its hash."""
    with ZipFile(wheel) as archive:
        return {
            each.filename: each.filename.endswith((".so", "RECORD")) or each.CRC
            for each in archive.infolist()
        }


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
    run(python, "-c", "import headrace.records._kernel", **here)
    run(python, ROOT / ".ci/check_wheel.py", **here)

    serve = [headrace, "serve", "--port=0", "--http-port=0", f"--hot-dir={hot_dir}"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True, **here) as broker:
        try:
            address = broker.stdout.readline().split("Kafka on ")[1].split(",")[0]
            (tmp_path / "in.csv").write_text('"a","b"\n1,"x"\n')
            run(headrace, "load", "t", "in.csv", "--broker", address, **here)
            run(headrace, "export", "t", "out.csv", "--broker", address, **here)
        finally:
            broker.terminate()
    assert broker.returncode == 0
    assert (tmp_path / "out.csv").read_text() == (tmp_path / "in.csv").read_text()
    assert "held-out flights" in run(headrace, "demo", **here)
    shutil.rmtree(tmp_path / "venv")
