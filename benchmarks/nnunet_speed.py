"""Time autoseg and nnU-Net with the same full-size network on a 512 x 512 x 200 CT, with one fold and no mirroring.

python benchmarks/nnunet_speed.py --nnunet-python ENV/bin/python

The row `streaming` requires nnU-Net 2.9. The time of the network is extrapolated from three windows in each tool.
"""

import shutil
import sys

from speed import configure_environment
from speed_steps.nnunet_model_steps import extrapolate_seconds
from timing import create_parser, prepare_benchmark_directory, report_results, time_command

ROWS = ["autoseg", "streaming", "nnunet"]
STEPS_MODULE = "speed_steps.nnunet_model_steps"


def main() -> None:
    parser = create_parser(__doc__, ROWS)
    parser.add_argument("--nnunet-python", default=sys.executable)
    options, table, details = parser.parse_args(), [], {}
    with prepare_benchmark_directory(options) as directory:
        configure_environment(directory, options.threads)
        if not (directory / "scan").exists():
            time_command(directory, sys.executable, "-m", "speed_steps.generate_ct", "scan", options.scale)
        time_command(directory, sys.executable, "-m", STEPS_MODULE, "write")
        for tool in options.rows:
            shutil.rmtree(directory / "out", ignore_errors=True)
            python = sys.executable if tool == "autoseg" else options.nnunet_python
            run = time_command(directory, python, "-m", STEPS_MODULE, tool)
            measurements = details[tool] = run.measurements
            other_seconds = run.seconds - measurements["network seconds"]
            table.append(
                {
                    "Predictor": tool,
                    "Windows": str(measurements["windows"]),
                    "One window": f"{measurements['window seconds']:.2f} s",
                    "All other work": f"{other_seconds:.1f} s",
                    "Total, extrapolated": f"{extrapolate_seconds(run):.0f} s",
                    "Peak memory": f"{run.peak_gb:.2f} GB",
                }
            )
    report_results(options, table, details)


if __name__ == "__main__":
    main()
