"""A route with its loaded models."""

import ssl
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from pydicom import Dataset

from autoseg.core.errors import InputError
from autoseg.core.files import compute_content_hash
from autoseg.core.parallel import DICOM_LOCK
from autoseg.inference.predictor import Predictor
from autoseg.serving.config import NodeConfig, RouteConfig
from autoseg.serving.inputs import JobInput, match_attributes


@dataclass(frozen=True)
class WrittenResult:
    uid: str
    model: str
    flags: list[str]


@dataclass(frozen=True)
class Route:
    config: RouteConfig
    called_ae_title: str
    predictor: Predictor
    ssl_context: ssl.SSLContext | None

    def matches_series(self, called_titles: Collection[str], header: Dataset) -> bool:
        return self.called_ae_title in called_titles and match_attributes(header, self.config.match)

    def write_result(self, job_input: JobInput, path: Path, superseded_uid: str | None) -> WrittenResult:
        """The UIDs are a function of the input and the models."""
        case = job_input.case
        result = self.predictor.predict_dicom_case(case)
        options = replace(
            result.writer_options,
            review_flags=[*job_input.flags, *result.writer_options.review_flags],
            superseded_uid=superseded_uid or "",
            uid_seed=compute_content_hash(job_input.content_hash, self.predictor.content_hash),
        )
        write_instance = case.write_rtstruct if self.config.format == "rtstruct" else case.write_seg
        with DICOM_LOCK:
            uid = write_instance(path, result.segmentation, options)
        return WrittenResult(uid, " + ".join(map(str, self.predictor.identities)), list(options.review_flags))


def load_routes(config: NodeConfig, base_directory: Path, work_directory: Path, device: str | None) -> list[Route]:
    """Routes with the same models and options share one `Predictor`."""
    predictors: dict[tuple[object, ...], Predictor] = {}
    routes = []
    for index, route in enumerate(config.routes):
        tls = route.send_to.tls
        ssl_context = (
            tls.create_context(base_directory, f"routes.{index}.send_to.tls", is_server=False) if tls else None
        )
        key = (route.models, route.structures, route.names, route.orientation)
        if key not in predictors:
            try:
                predictors[key] = _load_predictor(route, base_directory, work_directory, device)
            except InputError as error:
                keys = "/".join(
                    name for name in ("models", "structures", "names", "orientation") if getattr(route, name)
                )
                raise InputError(f"routes.{index}.{keys}: {error}") from error
        channel_names = [channel.name for channel in predictors[key].channels]
        for name in route.channel_match.keys() - channel_names:
            raise InputError(f"routes.{index}.channel_match.{name}: expected one of {', '.join(channel_names)}.")
        routes.append(Route(route, route.called_ae_title or config.ae_title, predictors[key], ssl_context))
    return routes


def _load_predictor(route: RouteConfig, base_directory: Path, work_directory: Path, device: str | None) -> Predictor:
    # Anything else is the name of a task.
    models = [
        path if (path := base_directory / model).exists() or path.suffix == ".zip" else model for model in route.models
    ]
    names = base_directory / route.names if route.names else None
    predictor = Predictor(
        models,
        structures=route.structures,
        names=names,
        orientation=route.orientation,
        device=device,
        workdir=work_directory,
    )
    predictor.check_orientation_known("DICOM input")
    return predictor
