"""Arguments and options that several commands use."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

TaskArgument = Annotated[str, Argument(help="A task's name, or a unique prefix of it.")]
WorkdirOption = Annotated[Path | None, Option(help="The work directory. Default: AUTOSEG_WORKDIR, or ./autoseg_work.")]
DeviceOption = Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps. Default: the fastest available device.")]
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace existing results that conflict.")]
BudgetOption = Annotated[
    str | None, Option(help="The training time per fold, such as 10min. Default: plan for accuracy.")
]
MemoryOption = Annotated[str | None, Option(help="The memory to plan for, such as 8GB. Default: the device's.")]
ChannelsOption = Annotated[str | None, Option(help="Use only these channels, such as CT,PET.")]
NameOption = Annotated[str | None, Option(help="The task's name. Default: the name of the dataset's directory.")]
ProfileOption = Annotated[
    str | None,
    Option(help="Plan for another machine: laptop, gpu-8gb, gpu-24gb, gpu-80gb, or a saved profile."),
]
PresetOption = Annotated[str | None, Option(help="Plan a published method: ren2021 or vesal2019.")]
RanksOption = Annotated[
    int | None, Option(min=1, help="Plan the batch size for this many data-parallel GPUs per fold. Default: 1.")
]
RegisterOption = Annotated[
    str | None,
    Option(help="Register channels to the first channel, such as MR, T1+T2, MR:rigid,PET:rigid or none."),
]
OrientationOption = Annotated[
    str | None,
    Option(help="For an nnU-Net model that does not record it: the axis codes of its training files, such as RAS."),
]
SourceOption = Annotated[
    str | None,
    Option("--from", metavar="MODEL", help="Fine-tune this model: a task, a fold, a model file or an exported zip."),
]


def split_names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]
