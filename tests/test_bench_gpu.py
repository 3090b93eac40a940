"""The accelerator benchmark, which runs small on a CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_it_checks_times_and_solves(tmp_path):
    script, output = Path(__file__).parents[1] / "bench" / "gpu.py", tmp_path / "gpu.json"
    command = [sys.executable, script, "-o", output]
    subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True, timeout=900)
    report = json.loads(output.read_text())
    assert report["device"] == "cpu"
    assert {"jax", "jaxlib", "jaxpomdp"} <= set(report["versions"])
    assert [row["kernel"] for row in report["kernels"]] == ["update", "successors", "backup"]
    assert all(row["error"] < 1e-4 for row in report["kernels"])
    (row,) = report["race"]
    assert row["lower"] <= row["verified"] <= 17.9245 <= row["upper"] + 1e-4
    assert row["gap speed-up"] is None
