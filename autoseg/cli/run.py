"""`autoseg run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import autoseg
from autoseg.cli import options, output, plan, select, status
from autoseg.core.errors import InputError

if TYPE_CHECKING:
    from autoseg.api.pipeline import RunResult
    from autoseg.api.slurm.submit import SubmitResult


def _create_slurm_option(help_text: str, *flags: str) -> Any:
    return Option(*flags, help=help_text, rich_help_panel="Slurm")


def run(
    dataset: Annotated[Path, Argument(help="The dataset's directory, or a planned task.")],
    budget: options.BudgetOption = None,
    memory: options.MemoryOption = None,
    channels: options.ChannelsOption = None,
    name: options.NameOption = None,
    profile: options.ProfileOption = None,
    preset: options.PresetOption = None,
    ranks: options.RanksOption = None,
    register: options.RegisterOption = None,
    source: options.SourceOption = None,
    both: Annotated[bool, Option("--both", help="Train 2d and 3d, not only the recommended configuration.")] = False,
    device: options.DeviceOption = None,
    devices: Annotated[str | None, Option(help="GPUs, one fold per GPU, such as 0,1. Default: all free.")] = None,
    slurm: Annotated[bool, _create_slurm_option("Submit Slurm jobs and return immediately.", "--slurm")] = False,
    partition: Annotated[str | None, _create_slurm_option("The partition.")] = None,
    time: Annotated[
        str | None, _create_slurm_option("The time limit per job, such as 12h. An unfinished fold is requeued.")
    ] = None,
    account: Annotated[str | None, _create_slurm_option("The account to charge.")] = None,
    gpus: Annotated[int | None, _create_slurm_option("Data-parallel GPUs per fold, or 0. Default: 1.")] = None,
    cpus: Annotated[int | None, _create_slurm_option("CPU cores per job. Default: 8 per GPU, at least 8.")] = None,
    job_memory: Annotated[
        str | None, _create_slurm_option("Host memory per job, such as 64GB. Default: the cluster's.")
    ] = None,
    sbatch: Annotated[
        list[str] | None, _create_slurm_option("Another sbatch option, such as constraint=a100. Repeatable.")
    ] = None,
    overwrite: options.OverwriteOption = False,
    workdir: options.WorkdirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Plan, train all folds, select and report."""
    slurm_options = {
        "partition": partition,
        "time": time,
        "account": account,
        "gpus": gpus,
        "cpus": cpus,
        "memory": job_memory,
        "sbatch": sbatch or None,
    }
    resources = {key: value for key, value in slurm_options.items() if value is not None}
    if slurm and not (partition and time):
        raise InputError("--slurm needs --partition and --time, as in `--slurm --partition gpu --time 12h`.")
    if resources and not slurm:
        raise InputError(
            f"The Slurm options ({', '.join(resources)}) need --slurm. Add it, or omit them to run locally."
        )
    result = autoseg.run(
        dataset,
        budget=budget,
        memory=memory,
        channels=options.split_names(channels),
        name=name,
        profile=profile,
        preset=preset,
        ranks=ranks,
        register=register,
        source=source,
        both=both,
        device=device,
        devices=devices,
        slurm=resources or None,
        overwrite=overwrite,
        workdir=workdir,
        on_plan=lambda plan_result: typer.echo(plan.format_text(plan_result), err=True),
    )
    output.print_result(result, format_text, to_json, as_json)


def format_text(result: RunResult | SubmitResult) -> str:
    if not hasattr(result, "jobs"):
        return f"{select.format_text(result)}\nThe report is {result.report}."
    name = result.folder.name
    if not result.jobs:
        return f"{name} is finished already, in {result.folder}."
    heading = f"{name} is submitted." if result.is_new else f"{name} already has queued jobs, so none was added."
    return "\n".join([heading, *status.format_jobs(result.jobs), "`autoseg status` shows their progress."])


def to_json(result: RunResult | SubmitResult) -> dict[str, Any]:
    if not hasattr(result, "jobs"):
        return {**select.to_json(result), "report": result.report}
    return {"folder": result.folder, "jobs": status.serialize_jobs(result.jobs), "is_new": result.is_new}
