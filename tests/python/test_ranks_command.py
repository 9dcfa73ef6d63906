"""`hotpass ranks`."""

import os
import subprocess
import sys

import pytest
from ranks.pool import long

from hotpass._commands.main import main
from hotpass._commands.ranks import MODES


@long
def test_every_mode_matches_one_process_under_torchrun():
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = ["-m", "hotpass", "ranks", "--layers=2", "--steps=3", "--backend=gloo"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output(
        [sys.executable, *torchrun, *command], env=environment, text=True, timeout=900
    )
    assert [line.split()[0] for line in output.splitlines() if " ok " in line] == list(MODES)


def test_bad_sizes_are_refused(capsys):
    with pytest.raises(SystemExit):
        main(["ranks", "--steps=1"])
    assert main(["ranks", "--width=20"]) == 1
    assert "multiple of 8" in capsys.readouterr().err
