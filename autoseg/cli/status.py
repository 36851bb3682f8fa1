"""`autoseg status`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import autoseg
from autoseg.cli import options, output

if TYPE_CHECKING:
    from autoseg.api.slurm.queue import SlurmJob
    from autoseg.api.status import TaskStatus
    from autoseg.serving.status import NodeStatus

_MAX_LISTED_JOBS, _MAX_LISTED_NOTICES = 50, 10


def status(
    task: Annotated[str | None, Argument(help="A task, or the configuration file of a node. Default: all.")] = None,
    patient_ids: Annotated[bool, Option("--patient-ids", help="Show the patient ID of each node job.")] = False,
    workdir: options.WorkdirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Show the progress of tasks, folds, Slurm jobs and DICOM nodes."""
    from autoseg.serving.status import read_node_statuses
    from autoseg.workspace.paths import resolve_work_directory

    work_directory = resolve_work_directory(workdir)
    nodes = read_node_statuses(work_directory, task)
    is_node_only = task and nodes and not (work_directory / task / "task.json").exists()
    tasks = [] if is_node_only else autoseg.status(task, workdir=workdir)
    node_lines = [line for node in nodes for line in format_node(node, patient_ids)]
    output.print_result(
        tasks,
        lambda tasks: "\n".join([format_text(tasks), *node_lines] if tasks or not nodes else node_lines),
        lambda tasks: [*to_json(tasks), *(serialize_node(node, patient_ids) for node in nodes)],
        as_json,
    )


def format_text(tasks: list[TaskStatus]) -> str:
    lines = []
    for task in tasks:
        stage = "planned" if task.is_planned else "not planned yet"
        lines.append(f"{task.name}: {'selected ' + ' and '.join(task.selected) if task.selected else stage}")
        for fold in task.folds:
            state = "finished" if fold.is_finished else f"at step {fold.step} of {fold.steps}"
            lines.append(f"  {fold.name}: {state}" + ("" if fold.dice is None else f", Dice {100 * fold.dice:.2f}"))
        if task.jobs:
            lines += [f"  {line}" for line in format_jobs(task.jobs)]
    return "\n".join(lines) or "There is no task yet. Start with `autoseg plan DATASET`."


def format_jobs(jobs: list[SlurmJob]) -> list[str]:
    lines = [f"Slurm jobs, with logs in {jobs[0].log.parent}:"]
    for job in jobs:
        line = f"  {job.id} {job.work}: {job.state}"
        first_line, *other_lines = job.detail.splitlines() or [""]
        if first_line:
            line += f" ({first_line} ...)" if other_lines else f" ({first_line})"
        if job.state != "completed" and job.log.exists():
            line += f", see {job.log.name}"
        lines.append(line)
    if any(job.exceeds_partition_limits for job in jobs):
        job_ids = " ".join(job.id for job in jobs if not job.is_terminated)
        lines.append(
            f"These jobs exceed the partition's limits and cannot start. Run `scancel {job_ids}`, and submit again "
            "with lower --cpus, --gpus, --job-memory or --time."
        )
    return lines


def to_json(tasks: list[TaskStatus]) -> list[dict[str, Any]]:
    return [
        {
            "name": task.name,
            "is_planned": task.is_planned,
            "folds": [
                {
                    "name": fold.name,
                    "is_finished": fold.is_finished,
                    "step": fold.step,
                    "steps": fold.steps,
                    "dice": fold.dice,
                }
                for fold in task.folds
            ],
            "selected": task.selected,
            "jobs": serialize_jobs(task.jobs),
        }
        for task in tasks
    ]


def serialize_jobs(jobs: list[SlurmJob]) -> list[dict[str, Any]]:
    return [{"id": job.id, "work": job.work, "state": job.state, "detail": job.detail, "log": job.log} for job in jobs]


def format_node(node: NodeStatus, show_patient_ids: bool) -> list[str]:
    from autoseg.serving.status import format_time

    counts = [f"{count} {state}" for state, count in node.state_counts.items()] or ["no job yet"]
    if node.receiving_count:
        counts.append(f"{node.receiving_count} series being received")
    lines = [f"{node.directory.name}: {', '.join(counts)}. Monitoring page: {node.directory.page_path}"]
    jobs = node.jobs_to_review
    if len(jobs) > _MAX_LISTED_JOBS:
        lines.append(f"  {len(jobs) - _MAX_LISTED_JOBS} earlier jobs to review are listed by --json.")
    for job in jobs[-_MAX_LISTED_JOBS:]:
        patient = f" of patient {node.patient_ids.get(job.series_key, '(deleted)')!r}" if show_patient_ids else ""
        lines.append(f"  {format_time(job.completed_time)} {job}{patient}: {job.state}. {job.message}")
    for notice in node.notices[-_MAX_LISTED_NOTICES:]:
        repeats = f" ({notice.count} times)" if notice.count > 1 else ""
        lines.append(f"  {format_time(notice.last_time)} {notice.message}{repeats}")
    return lines


def serialize_node(node: NodeStatus, show_patient_ids: bool) -> dict[str, Any]:
    """The entry has the keys of a task too, so that a program that reads tasks can iterate over all entries."""
    jobs = [
        {
            "id": job.id,
            "series_uid": job.series_uid,
            "patient_id": node.patient_ids.get(job.series_key) if show_patient_ids else None,
            "route": job.route,
            "state": job.state,
            "is_flagged": bool(job.flags),
            "message": job.message,
            "model": job.model,
            "result_uid": job.result_uid,
            "completed_time": job.completed_time,
            "delivered_time": job.delivered_time,
        }
        for job in node.jobs
    ]
    notices = [{"message": item.message, "count": item.count, "last_time": item.last_time} for item in node.notices]
    return {
        "name": node.directory.name,
        "is_planned": False,
        "folds": [],
        "selected": [],
        "jobs": [],
        "node": {
            "page": node.directory.page_path,
            "receiving_count": node.receiving_count,
            "jobs": jobs,
            "notices": notices,
        },
    }
