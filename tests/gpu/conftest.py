import json

import pytest

from tests.support.nvml import SimulatedGpus


@pytest.fixture
def jobs_file(tmp_path):
    def write(*jobs):
        lines = [
            line
            for job in jobs
            for line in ("[[job]]", *(f"{key} = {json.dumps(value)}" for key, value in job.items()))
        ]
        (tmp_path / "jobs.toml").write_text("\n".join(lines))
        return tmp_path / "jobs.toml"

    return write


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Simulated GPUs, for the processes that this test starts."""
    (tmp_path / "nvml").mkdir()
    simulated = SimulatedGpus(tmp_path / "nvml")
    for name in ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path / "mps"))
    for name, value in simulated.variables.items():
        monkeypatch.setenv(name, value)
    return simulated
