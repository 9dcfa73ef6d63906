"""Capturing and replaying CUDA graphs, on a machine with no GPU."""

import os
import subprocess
import sys
from pathlib import Path

import mock_gpu
import pytest
import torch


@pytest.mark.skipif(
    torch.cuda.is_available() or not (torch.version.cuda or "").startswith("13."),
    reason="the mock stands in for CUDA 13",
)
def test_replays_run_what_launches_would(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("mock_replays.py")]
    environment = os.environ | mock_gpu.build(tmp_path)
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
