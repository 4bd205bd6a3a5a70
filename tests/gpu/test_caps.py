"""`limit_gpu_memory`, against stand-ins for the frameworks. `test_cuda.py` has the real ones."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import headrace
from headrace.units import GIB, MIB


@pytest.fixture
def caps(monkeypatch):
    """The bytes that each framework would allow on a card of 16 GiB."""
    caps = {}
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        get_device_properties=lambda device: SimpleNamespace(total_memory=16 * GIB),
        set_per_process_memory_fraction=lambda part, device: caps.update(torch=part * 16 * GIB),
    )
    config = SimpleNamespace(
        LogicalDeviceConfiguration=lambda memory_limit: memory_limit * MIB,
        list_physical_devices=lambda kind: [kind],
        set_logical_device_configuration=lambda device, limits: caps.update(tf=sum(limits)),
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace(config=config))
    with mock.patch.dict(os.environ, clear=True):
        yield caps


@pytest.mark.parametrize(
    ("variables", "mib"),
    [
        ({"HEADRACE_GPU_MEMORY": str(4 * GIB)}, 4096),
        ({"CUDA_DEVICE_MEMORY_LIMIT_0": "3000m"}, 3000 - 512),
        ({"CUDA_DEVICE_MEMORY_LIMIT_0": "4352m", "HEADRACE_GPU_MEMORY": "4GiB"}, 4096),
        ({"CUDA_DEVICE_MEMORY_LIMIT_0": "3000m", "HEADRACE_GPU_MEMORY": "4GiB"}, 3000),
        ({"VOLCANO_GPU_ALLOCATED": "2048", "VOLCANO_GPU_MEMORY_TOTAL": "16384"}, 2048 - 512),
    ],
)
def test_the_cap_comes_from_the_launcher_or_the_pod(caps, variables, mib):
    os.environ.update(variables)
    assert headrace.limit_gpu_memory() == mib * MIB
    assert caps == {"torch": mib * MIB, "tf": mib * MIB}


@pytest.mark.parametrize("variables", [{}, {"VOLCANO_GPU_ALLOCATED": "2"}])
def test_without_a_grant_of_memory_nothing_is_capped(caps, variables):
    os.environ.update(variables)
    assert (headrace.limit_gpu_memory(), caps) == (None, {})


def test_a_pods_slice_is_addressed_by_uuid(caps):
    os.environ["NVIDIA_VISIBLE_DEVICES"] = "MIG-1234"
    assert headrace.limit_gpu_memory("20GiB") == 20 * GIB
    assert (os.environ["CUDA_VISIBLE_DEVICES"], caps["torch"]) == ("MIG-1234", 16 * GIB)


def test_a_cap_that_cannot_work_is_not_silent(caps, monkeypatch):
    config = sys.modules["tensorflow"].config
    config.set_logical_device_configuration = mock.Mock(side_effect=RuntimeError("initialized"))
    with pytest.raises(headrace.Error, match="right after the imports"):
        headrace.limit_gpu_memory("1GiB")
    with pytest.raises(headrace.InvalidArgument, match="give a unit"):
        headrace.limit_gpu_memory(4096)
    for name in ("torch", "tensorflow"):
        monkeypatch.delitem(sys.modules, name)
    with pytest.warns(UserWarning, match="no framework"):
        headrace.limit_gpu_memory("1GiB")


def test_jax_in_a_pod_gets_its_fraction_of_the_card(gpus):
    gpus.set({"uuid": "GPU-a", "gib": 16})
    script = "import headrace, os, sys; sys.modules['jax'] = sys; headrace.limit_gpu_memory();"
    script += "print(os.environ['XLA_PYTHON_CLIENT_MEM_FRACTION'])"
    env = os.environ | {"CUDA_DEVICE_MEMORY_LIMIT_0": "4608m"}
    assert float(subprocess.check_output([sys.executable, "-c", script], env=env)) == 0.25
