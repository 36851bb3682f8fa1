"""Sends series to `autoseg serve` with storescu, and lets it deliver to Orthanc. Run it with LOOPBACK_ONLY_PREFIX.

python -m tests.serving.orthanc_round_trip DIRECTORY MODEL SERIES_DIRECTORY...
"""

import json
import subprocess
import sys
from pathlib import Path

from tests.serving.peers import (
    ECHOSCU,
    HOST,
    ORTHANC,
    build_storescu_command,
    is_listening,
    is_node_idle,
    reserve_port,
    run_process,
)
from tests.waiting import wait_until

CONFIG = """[listen]
port = {port}
ae_title = "AUTOSEG"
allowed_ae_titles = ["SCANNER"]
settle_seconds = 1

[limits]
min_free_gb = 0.01

[[routes]]
models = [{model}]
send_to = {{host = "127.0.0.1", port = {orthanc_port}, ae_title = "PLANNING"}}
"""


def run_round_trip(directory, model, *series_directories):
    with reserve_port() as port, reserve_port() as orthanc_port:
        config = CONFIG.format(port=port, orthanc_port=orthanc_port, model=json.dumps(str(model)))
        (directory / "node.toml").write_text(config)
        orthanc_config = {"DicomAet": "PLANNING", "DicomPort": orthanc_port, "DicomCheckCalledAet": True}
        orthanc_config |= {"HttpServerEnabled": False, "StorageDirectory": "orthanc", "IndexDirectory": "index"}
        (directory / "orthanc.json").write_text(json.dumps(orthanc_config))
        with (
            (directory / "node.log").open("w") as log,
            run_process([ORTHANC, "orthanc.json"], cwd=directory),
            run_process([sys.executable, "-m", "autoseg", "serve", "node.toml"], cwd=directory, stderr=log) as node,
        ):
            wait_until(lambda: is_listening(port) or node.poll() is not None)
            subprocess.run([ECHOSCU, "-aet", "SCANNER", "-aec", "AUTOSEG", HOST, str(port)], check=True)
            for series_directory in series_directories:
                subprocess.run(build_storescu_command(port, series_directory), check=True)
            wait_until(lambda: is_node_idle(directory / "autoseg_work"), 120)
            node.terminate()
            assert node.wait() == 143


if __name__ == "__main__":
    run_round_trip(*map(Path, sys.argv[1:]))
