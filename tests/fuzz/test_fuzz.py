"""Each target runs more cases with more `--seeds`. `make fuzz` is the long run."""

import subprocess
import sysconfig
from pathlib import Path

import pytest

from headrace.records import kernel
from tests.fuzz.child import fuzz

pytestmark = pytest.mark.timeout(0)  # The child limits each case.


@pytest.fixture
def scale(request):
    return request.config.getoption("--seeds")


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The environment in which a child runs the kernel under ASan and UBSan."""
    try:
        runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    except FileNotFoundError:
        pytest.skip("gcc is not installed")
    if not Path(runtime).is_absolute():
        pytest.skip("gcc's sanitizers are not installed")
    library = tmp_path_factory.mktemp("kernel") / "_kernel.so"
    flags = ["-shared", "-fPIC", "-g", "-O1", "-I", sysconfig.get_path("include")]
    flags += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    source = Path(kernel.__file__).with_name("_kernel.c")
    subprocess.run(["gcc", *flags, source, "-o", library], check=True)
    return {"KERNEL": str(library), "LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}


def test_requests(scale, tally):
    tally(**(outcomes := fuzz("requests", 600 * scale)))
    assert min(outcomes["read"], outcomes["malformed"]) > 60 * scale


def test_batches(scale, tally):
    tally(**(outcomes := fuzz("batches", 500 * scale)))
    assert min(outcomes["accepted"], outcomes["INVALID_RECORD"]) > 50 * scale


def test_the_kernel(scale, sanitized, tally):
    tally(**(outcomes := fuzz("kernel", 600 * scale, **sanitized)))
    assert len(outcomes) == 6


def test_types(scale, tally):
    tally(**(outcomes := fuzz("types", 100 * scale)))
    assert min(outcomes["converted"], outcomes["refused"]) > 10 * scale


def test_tables(scale, tally):
    tally(**(outcomes := fuzz("tables", 200 * scale)))
    assert min(outcomes["read"], outcomes["refused"]) > 20 * scale
