import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_three_daemons_keep_the_rules_through_a_kill_a_stop_a_partition_and_a_crash_of_the_database(postgres):
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    small = ["--audits=12", "--lease=3", "--rate=1200", "--delay=0.3", "--untimed"]
    command = [sys.executable, "-m", "bench.hosts_faults", *small]
    trial = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert trial.returncode == 0, trial.stdout + trial.stderr
    assert trial.stdout.count("kept ") == 9
