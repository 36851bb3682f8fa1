"""`autoseg train`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import autoseg
from autoseg.cli import options, output
from autoseg.core.errors import InputError
from autoseg.core.parallel import get_global_rank

if TYPE_CHECKING:
    from autoseg.cross_validation.scheduler import TrainResult


def train(
    task: options.TaskArgument,
    configuration_and_fold: Annotated[
        list[str] | None,
        Argument(
            metavar="[CONFIGURATION] [FOLD]",
            help="2d or 3d (default: the recommended one); fold0 to fold4, cv for all (default) or full.",
        ),
    ] = None,
    steps: Annotated[int | None, Option(help="The number of training steps. Default: the plan's.")] = None,
    seed: Annotated[int, Option(help="The seed of the initial weights and the samples.")] = 0,
    device: options.DeviceOption = None,
    devices: Annotated[
        str | None,
        Option(
            help="GPUs, such as 0,1: data parallelism for one fold, or one fold per GPU for cv (default: all free)."
        ),
    ] = None,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also write the curves for TensorBoard.")] = False,
    overwrite: options.OverwriteOption = False,
    workdir: options.WorkdirOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Train folds, and evaluate them on their held-out cases."""
    configuration, fold = _parse_configuration_and_fold(configuration_and_fold or [])
    results = autoseg.train(
        task,
        configuration,
        fold,
        steps=steps,
        seed=seed,
        device=device,
        devices=devices,
        tensorboard=tensorboard,
        overwrite=overwrite,
        workdir=workdir,
    )
    if get_global_rank() == 0:
        output.print_result(results, format_text, to_json, as_json)


def _parse_configuration_and_fold(arguments: list[str]) -> tuple[str | None, str]:
    if len(arguments) > 2:
        raise InputError(f"Pass at most a configuration and a fold, such as `3d fold0`, got `{' '.join(arguments)}`.")
    tokens = [argument.lower() for argument in arguments]
    configuration = tokens.pop(0) if len(tokens) == 2 or tokens in (["2d"], ["3d"]) else None
    fold = tokens[0] if tokens else "cv"
    return configuration, f"fold{fold}" if fold.isdigit() else fold


def format_text(results: list[TrainResult]) -> str:
    paragraphs = []
    for result in results:
        text = f"{result.name} {'is finished' if result.is_new else 'was finished already'}, in {result.folder}."
        if result.summary:
            text += f" Validation metrics:\n{result.summary.table()}"
        paragraphs.append(text)
    return "\n\n".join(paragraphs)


def to_json(results: list[TrainResult]) -> list[dict[str, Any]]:
    return [
        {
            "name": result.name,
            "folder": result.folder,
            "summary": output.serialize_schema(result.summary) if result.summary else None,
            "is_new": result.is_new,
        }
        for result in results
    ]
