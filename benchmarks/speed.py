"""Time autoseg and nnU-Net alternately, on the same cores. docs/results.md describes the method.

python benchmarks/speed.py --nnunet-env ENV --data DATA --hnc-model FOLD_DIRECTORY --json speed.json
"""

import argparse
import functools
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from speed_steps.nnunet_model_steps import PLANNED_MODEL_DIRECTORY, extrapolate_seconds
from timing import TimedProcess, create_parser, prepare_benchmark_directory, report_results, time_autoseg, time_command

from autoseg.cli.main import MMAP_THRESHOLD_BYTES, TRIM_THRESHOLD_BYTES

TableRow = tuple[str, str, str, str, str, str]
COLUMNS = ("Workload", "Baseline", "autoseg", "Result", "Required", "Goal")
ROWS = ["predict", "overhead", "small_model", "memory", "convolutions", "plan", "metrics", "startup"]
CHEST, HIPPOCAMPUS = "Dataset900_Chest", "Dataset004_Hippocampus"
COPY_SCRIPT = "import SimpleITK as sitk; sitk.WriteImage(sitk.ReadImage('offset/ct_0000.nii.gz'), 'copy.nii.gz')"
# Each runs with the name of a finished task, and with a mistyped one. `evaluate` always computes its metrics again.
STARTUP_COMMANDS = [
    "plan {} --budget 30s --profile laptop",
    *(f"{command} {{}}" for command in ("train", "select", "run", "update", "report", "status")),
    "compare {} --channels CT",
    "export {} -o model.zip --overwrite",
    "predict -i Phantoms/imagesTs -o out -m {}",
]
STARTUP_REPEAT_COUNT = 5
WARMUP_SCRIPT = "import autoseg, SimpleITK; autoseg.plan, autoseg.predict, autoseg.Predictor"


def make_speedup_row(
    workload: str, baseline_name: str, baseline_seconds: float, seconds: float, required: str = "", goal: str = ""
) -> TableRow:
    precision = 4 if baseline_seconds >= 999 else 3
    baseline = f"{baseline_name} {baseline_seconds:.{precision}g} s"
    return workload, baseline, f"{seconds:.3g} s", f"{baseline_seconds / seconds:.1f}× as fast", required, goal


def configure_environment(directory: Path, thread_count: int) -> None:
    os.environ.update({f"nnUNet_{name}": str(directory / name) for name in ("raw", "preprocessed", "results")})
    # autoseg's CLI configures the allocator, so all other steps get the same settings, including nnU-Net's.
    os.environ.update(
        nnUNet_def_n_proc=str(thread_count),
        THP_MEM_ALLOC_ENABLE="1",
        MALLOC_MMAP_THRESHOLD_=str(MMAP_THRESHOLD_BYTES),
        MALLOC_TRIM_THRESHOLD_=str(TRIM_THRESHOLD_BYTES),
    )


class SpeedBenchmark:
    """Has a `measure_<row>` method for each of ROWS. Shared setup steps are cached."""

    def __init__(self, options: argparse.Namespace, directory: Path) -> None:
        self.options, self.directory = options, directory
        self.details: dict[str, Any] = {}
        configure_environment(directory, options.threads)
        self.plan_dataset = functools.cache(self.plan_dataset)
        self.generate_model = functools.cache(self.generate_model)

    def warm_up(self) -> None:
        """Import the libraries once, so that no timing includes a cold disk cache or bytecode compilation."""
        if not (marker_path := self.directory / "warm.done").exists():
            self.run_step("nnunet_steps", "warm_up")
            time_command(self.directory, sys.executable, "-c", WARMUP_SCRIPT)
            marker_path.touch()

    def measure_predict(self) -> Iterator[TableRow]:
        nnunet_seconds = min(sum(self.nnunet_prediction["seconds"].values()), self.time_streaming_prediction())
        for windows, workload, required, goal in (
            ("screened", "CT, file to file, planned for an 8 GB GPU", "15×", "40×"),
            ("all", "Every window, without screening", "10×", "20×"),
        ):
            run = self.time_prediction("scan", windows)
            yield make_speedup_row(workload, "nnU-Net, extrapolated:", nnunet_seconds, run.seconds, required, goal)
        yield "Its peak memory", "", f"{run.peak_gb:.2f} GB", "", "", ""

    def measure_overhead(self) -> Iterator[TableRow]:
        nnunet_phases = self.nnunet_prediction["seconds"]
        self.generate_model("scan")
        runs = self.details["overhead"] = [self.run_step("autoseg_steps", "overhead").measurements for _ in range(3)]
        seconds = median(sum(phases.values()) for phases in runs)
        nnunet_seconds = nnunet_phases["read and preprocess"] + nnunet_phases["resample back and write"]
        yield make_speedup_row("That CT without the network", "nnU-Net:", nnunet_seconds, seconds, "5×", "10×")

    def measure_small_model(self) -> Iterator[TableRow]:
        self.generate_images("scan")
        copy_seconds, predict_seconds, peak_gb = [], [], 0.0
        for _ in range(3):
            copy_seconds.append(time_command(self.directory, sys.executable, "-c", COPY_SCRIPT).seconds)
            self.remove_directory("out")
            arguments = ["-i", "offset", "-o", "out", "-m", self.hnc_model_path, "--device", "cpu"]
            run = time_autoseg(self.directory, "predict", *arguments)
            predict_seconds.append(run.seconds)
            peak_gb = max(peak_gb, run.peak_gb)
        self.details["small model"] = {"SimpleITK": copy_seconds, "autoseg": predict_seconds}
        baseline_seconds, seconds = median(copy_seconds), median(predict_seconds)
        workload = "That CT with a five-minute model, start-up included"
        baseline = f"SimpleITK's read and write: {baseline_seconds:.3g} s"
        yield workload, baseline, f"{seconds:.3g} s", f"{seconds / baseline_seconds:.1f}× as long", "4×", "2×"
        yield "Its peak memory", "", f"{peak_gb:.2f} GB", "", "3 GB", "2 GB"

    def measure_memory(self) -> Iterator[TableRow]:
        run = self.time_prediction("large")
        workload = "Peak memory for 512 × 512 × 600 with 100 structures"
        yield workload, "", f"{run.peak_gb:.2f} GB, in {run.seconds:.3g} s", "", "6 GB", "4 GB"

    def measure_convolutions(self) -> Iterator[TableRow]:
        for name, model_path in (
            ("8 GB plan", self.generate_model("scan")),
            ("five-minute model", self.hnc_model_path),
        ):
            measurements = self.run_step("autoseg_steps", "convolutions", model_path).measurements
            self.details[f"convolutions, {name}"] = measurements
            gflops, matmul_gflops = measurements["convolutions"], measurements["matmul"]
            workload = f"Convolutions of the {name}, {measurements['dtype']}"
            baseline = f"Matrix product: {matmul_gflops:.0f} GFLOP/s"
            yield workload, baseline, f"{gflops:.0f} GFLOP/s", f"{gflops / matmul_gflops:.0%}", "50%", "75%"

    def measure_plan(self) -> Iterator[TableRow]:
        for dataset_name, label in ((HIPPOCAMPUS, "Hippocampus"), (CHEST, "20 CTs")):
            nnunet_seconds, seconds = self.plan_dataset(dataset_name)
            yield make_speedup_row(f"`plan` on {label}", "nnU-Net:", nnunet_seconds, seconds, "3×", "8×")
            seconds += self.run_step("autoseg_steps", "preprocess", dataset_name).seconds
            self.remove_directory(f"autoseg_work/{dataset_name}/cache")
            yield make_speedup_row("The same with the preprocessing of `train`", "nnU-Net:", nnunet_seconds, seconds)

    def measure_metrics(self) -> Iterator[TableRow]:
        self.generate_images("scan")
        modules = ("nnunet_steps", "autoseg_steps")
        pairs = [[self.run_step(module, "metrics").measurements for module in modules] for _ in range(3)]
        self.details["metrics"] = pairs
        baseline_seconds, seconds = (median(run["seconds"] for run in runs) for runs in zip(*pairs, strict=True))
        yield make_speedup_row("All metrics of four organs", "surface-distance:", baseline_seconds, seconds, "1×", "3×")

    def measure_startup(self) -> Iterator[TableRow]:
        directory = self.directory / "idle"
        commands = [text.format(name) for name in ("Phantoms", "typo") for text in STARTUP_COMMANDS]
        commands += ["evaluate -p typo -r typo", "import typo imported", "import dicom imported"]
        if not directory.exists():
            directory.mkdir()
            (directory / "dicom").symlink_to(self.options.data.resolve() / "formats/sarcoma_dicom")
            time_command(directory, sys.executable, "-m", "speed_steps.generate_task")
        scripts = {"import torch": ["-c", "import torch"]} | {
            text: ["-m", "autoseg", *text.split()] for text in commands
        }
        seconds: dict[str, list[float]] = self.details.setdefault("startup", {text: [] for text in scripts})
        for _ in range(1 + STARTUP_REPEAT_COUNT):  # the first round brings the outputs up to date
            for text, arguments in scripts.items():
                run = time_command(directory, sys.executable, *arguments, exit_code=2 if "typo" in text else 0)
                seconds[text].append(run.seconds)
        torch_seconds, *command_seconds = (median(values[1:]) for values in seconds.values())
        for text, value in zip(commands, command_seconds, strict=True):
            baseline, result = f"import torch: {torch_seconds:.2f} s", f"{value / torch_seconds:.2f}× as long"
            yield f"`{text}`", baseline, f"{value:.2f} s", result, "0.5×", "0.3 s"

    @functools.cached_property
    def nnunet_prediction(self) -> dict[str, Any]:
        self.generate_images("scan")
        self.plan_dataset(CHEST)
        return self.details.setdefault("nnU-Net's prediction", self.run_step("nnunet_steps", "predict").measurements)

    @property
    def hnc_model_path(self) -> Path:
        return self.options.hnc_model.resolve() / "model.safetensors"

    def time_streaming_prediction(self) -> float:
        """Extrapolate the time of the streaming predictor, which requires nnU-Net 2.9."""
        self.run_step("nnunet_model_steps", "write_planned")
        self.remove_directory("out")
        run = self.run_step("nnunet_model_steps", "streaming", PLANNED_MODEL_DIRECTORY)
        self.details["nnU-Net's streaming prediction"] = {"seconds": extrapolate_seconds(run), **run.measurements}
        return extrapolate_seconds(run)

    def time_prediction(self, image_name: str, windows: str = "screened") -> TimedProcess:
        self.generate_model(image_name)
        self.remove_directory("out")
        run = self.run_step("autoseg_steps", "predict", image_name, windows)
        self.details[f"prediction of {image_name}, {windows} windows"] = {"seconds": run.seconds, **run.measurements}
        return run

    def generate_model(self, image_name: str) -> str:
        self.generate_images(image_name)
        if image_name == "scan":
            self.plan_dataset(CHEST)
        self.run_step("generate_models", image_name)
        return f"{image_name}.safetensors"

    def plan_dataset(self, dataset_name: str) -> tuple[float, float]:
        """Return nnU-Net's and autoseg's seconds. nnU-Net skips preprocessing unless the `plan` row is requested."""
        if dataset_name == CHEST:
            self.generate_images("training")
        else:
            self.link_hippocampus()
        threads, is_timed, nnunet_seconds = self.options.threads, "plan" in self.options.rows, 0.0
        if is_timed or not (self.directory / "preprocessed" / dataset_name / "nnUNetPlans_torchres.json").exists():
            self.remove_directory(f"preprocessed/{dataset_name}")
            command = [
                self.options.nnunet_env.absolute() / "bin/nnUNetv2_plan_and_preprocess",
                "-d",
                dataset_name[7:10],
            ]
            command += ["-pl", "nnUNetPlanner_torchres", "-c", "3d_fullres", "-np", threads, "-npfp", threads]
            command.append("--verify_dataset_integrity" if is_timed else "--no_pp")
            nnunet_seconds = time_command(self.directory, *command).seconds
            self.remove_directory(f"preprocessed/{dataset_name}/nnUNetPlans_torchres_3d_fullres")
        self.remove_directory(f"autoseg_work/{dataset_name}")
        run = time_autoseg(self.directory, "plan", f"raw/{dataset_name}", "--profile", "gpu-8gb")
        return nnunet_seconds, run.seconds

    def link_hippocampus(self) -> None:
        """nnU-Net does not read the Decathlon's layout."""
        self.remove_directory(f"raw/{HIPPOCAMPUS}")
        source, target = self.options.data.resolve() / "Task04_Hippocampus", self.directory / "raw" / HIPPOCAMPUS
        file_names = sorted(path.name for path in (source / "labelsTr").glob("[!.]*.nii.gz"))
        file_names = file_names[: max(5, round(len(file_names) * self.options.scale**2))]
        for directory_name, suffix in (("imagesTr", "_0000.nii"), ("labelsTr", ".nii")):
            (target / directory_name).mkdir(parents=True)
            for name in file_names:
                (target / directory_name / name.replace(".nii", suffix)).symlink_to(source / directory_name / name)
        metadata = {
            "channel_names": {"0": "MRI"},
            "labels": {"background": 0, "Anterior": 1, "Posterior": 2},
            "numTraining": len(file_names),
            "file_ending": ".nii.gz",
        }
        (target / "dataset.json").write_text(json.dumps(metadata))

    def generate_images(self, image_name: str) -> None:
        if not (marker_path := self.directory / f"{image_name}.done").exists():
            self.run_step("generate_ct", image_name, self.options.scale)
            marker_path.touch()

    def run_step(self, module: str, *arguments: object) -> TimedProcess:
        python = self.options.nnunet_env.absolute() / "bin/python" if module.startswith("nnunet") else sys.executable
        return time_command(self.directory, python, "-m", f"speed_steps.{module}", *arguments)

    def remove_directory(self, relative_path: str) -> None:
        shutil.rmtree(self.directory / relative_path, ignore_errors=True)


def main() -> None:
    parser = create_parser(__doc__, ROWS)
    parser.add_argument(
        "--nnunet-env", type=Path, required=True, help="environment with nnunetv2 2.9 and surface-distance"
    )
    parser.add_argument("--data", type=Path, required=True, help="directory with Task04_Hippocampus and formats")
    parser.add_argument("--hnc-model", type=Path, help="a fold of Task01_HNC, trained for five minutes")
    options = parser.parse_args()
    if not options.hnc_model and {"small_model", "convolutions"} & set(options.rows):
        parser.error("the rows small_model and convolutions require --hnc-model")
    table, failed_rows = [], []
    with prepare_benchmark_directory(options) as directory:
        benchmark = SpeedBenchmark(options, directory)
        benchmark.warm_up()
        for name in options.rows:
            try:
                for row in getattr(benchmark, f"measure_{name}")():
                    print(*filter(None, row), sep="; ", file=sys.stderr, flush=True)
                    table.append(dict(zip(COLUMNS, row, strict=True)))
            except RuntimeError as error:
                print(error, file=sys.stderr, flush=True)
                failed_rows.append(name)
    report_results(options, table, benchmark.details)
    sys.exit(f"These rows failed: {', '.join(failed_rows)}." if failed_rows else 0)


if __name__ == "__main__":
    main()
