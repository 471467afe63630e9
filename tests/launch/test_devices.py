"""Sharing out this host's GPUs, whose number is stood in for."""

import pytest
import torch

from samerun._launch.job import Job
from samerun._launch.local.engine import LocalEngine, LocalOptions

SCRIPT = """
import os, sys
os.write(1, f"rank {os.environ['RANK']} sees {os.environ['CUDA_VISIBLE_DEVICES']}\\n".encode())
os.write(2, b"a remark\\n")
"""


def test_a_job_sees_only_its_own_gpus_and_writes_only_to_its_log(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-ab12,2")
    (script := tmp_path / "job.py").write_text(SCRIPT)
    with LocalEngine(LocalOptions()) as engine:
        with pytest.raises(ValueError, match="--devices 4 is more than the 3 GPU"):
            engine.devices(4)
        devices, log = tuple(engine.devices(None)[1:]), tmp_path / "log"
        assert engine.submit(Job((str(script),), 2, devices=devices, log=str(log))).wait() == 0
    seen = [f"rank {rank} sees GPU-ab12,2" for rank in range(2)]
    assert sorted(log.read_text().splitlines()) == ["a remark", "a remark", *seen]
    assert capfd.readouterr() == ("", "")
