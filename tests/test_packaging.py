"""The package as users install it: outside the checkout, with nothing but what it declares."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LEFT_OUT = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def wheel_from_sdist(source, folder):
    run(sys.executable, "-m", "build", "--outdir", folder / "dist", source)
    [wheel] = (folder / "dist").glob("*-abi3-*.whl")
    return wheel.as_uri()


def git_url(source, folder):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
        run(*git, *step)
    return f"git+file://localhost{source}"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("locate", [wheel_from_sdist, git_url])
def test_an_install_serves_loads_exports_and_runs_the_demo(tmp_path, hot_dir, locate):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=LEFT_OUT)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    python, headrace = tmp_path / "venv/bin/python", tmp_path / "venv/bin/headrace"
    requirement = f"headrace[demo] @ {locate(source, tmp_path)}"
    run(python, "-m", "pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", requirement)
    shutil.rmtree(source)
    here = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    run(python, "-c", "import headrace.formats._kernel", **here)
    if locate is wheel_from_sdist:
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
