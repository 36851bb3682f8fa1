"""Registration of a case's channels, with an optional on-disk cache keyed by the content of the images."""

import hashlib
import logging
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from autoseg.core.files import write_atomically
from autoseg.core.geometry import Geometry, Volume
from autoseg.preprocessing.registration.transform import RegistrationResult, Registrations, SpatialTransform
from autoseg.schemas.preprocessing import ChannelConfig, RegistrationConfig
from autoseg.schemas.versioning import compute_config_hash

logger = logging.getLogger(__name__)

# Increment this, and the preprocessing cache's revision, whenever the same images would be registered differently.
_CACHE_REVISION = 1


def register_channels(
    volumes: Mapping[str, Volume], channels: Sequence[ChannelConfig], cache_directory: Path | None = None
) -> dict[str, RegistrationResult]:
    """Register to the first of `channels` every other one that has a RegistrationConfig and is in `volumes`.

    Channels with equal configurations are registered jointly, and get the same transform.
    """
    return register_channel_sets(volumes, [channels], cache_directory)[0]


def register_channel_sets(
    volumes: Mapping[str, Volume], channel_sets: Iterable[Sequence[ChannelConfig]], cache_directory: Path | None = None
) -> list[dict[str, RegistrationResult]]:
    """Call `register_channels` for each member of an ensemble, computing each distinct registration once."""
    results: dict[tuple[tuple[str, ...], RegistrationConfig], RegistrationResult] = {}
    registration_sets = []
    for channels in channel_sets:
        groups: dict[RegistrationConfig, list[str]] = {}
        for channel in channels[1:]:
            if channel.registration and channel.name in volumes:
                groups.setdefault(channel.registration, []).append(channel.name)
        registrations: dict[str, RegistrationResult] = {}
        for group_config, moving_names in groups.items():
            names, config = (channels[0].name, *moving_names), group_config.replace(group="")
            if (names, config) not in results:
                results[names, config] = _load_or_register([volumes[name] for name in names], config, cache_directory)
            registrations |= dict.fromkeys(moving_names, results[names, config])
        registration_sets.append(registrations)
    return registration_sets


def get_registration_failures(registrations: Registrations) -> list[tuple[str, str]]:
    """Return the name of each channel whose registration failed, and a message that completes "Channel X ..."."""
    return [
        (name, f"could not be registered: {result.failure}") for name, result in registrations.items() if result.failure
    ]


def log_registration_failures(registrations: Registrations, case_name: str = "") -> None:
    prefix = f"{case_name}: " if case_name else ""
    for name, message in get_registration_failures(registrations):
        logger.warning("%s%s %s. It is aligned by its header only.", prefix, name, message)


def _load_or_register(
    volumes: Sequence[Volume], config: RegistrationConfig, cache_directory: Path | None
) -> RegistrationResult:
    """`volumes` holds the reference, followed by the moving images."""
    path = None
    if cache_directory is not None:
        content_hash = compute_config_hash(_CACHE_REVISION, list(map(_compute_volume_digest, volumes)), config)
        path = cache_directory / f"{content_hash}.npz"
        if cached_result := _load_result(path):
            return cached_result
    from autoseg.preprocessing.registration.registrar import register_volumes

    result = register_volumes(volumes[0], volumes[1:], config)
    if path is not None:
        _save_result(path, result)
    return result


def _compute_volume_digest(volume: Volume) -> str:
    digest = hashlib.sha256(np.ascontiguousarray(volume.array).data)
    digest.update(f"{volume.array.shape}{volume.array.dtype}{volume.geometry.affine.tolist()}".encode())
    return digest.hexdigest()


def _save_result(path: Path, result: RegistrationResult) -> None:
    transform = result.transform
    arrays: dict[str, Any] = {"matrix": transform.matrix} if transform else {}
    if transform and transform.field is not None and transform.geometry:
        arrays |= {"field": transform.field, "affine": transform.geometry.affine}
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, failure=result.failure, moved_mm=result.mean_displacement_mm, **arrays)


def _load_result(path: Path) -> RegistrationResult | None:
    """A missing, unreadable or corrupt file is a cache miss."""
    try:
        with path.open("rb") as stream:
            arrays = dict(np.load(stream))
    except OSError, EOFError, ValueError, zipfile.BadZipFile:
        return None
    field = arrays.get("field")
    geometry = None if field is None else Geometry(field.shape[1:], arrays["affine"])
    transform = SpatialTransform(arrays["matrix"], field, geometry) if "matrix" in arrays else None
    return RegistrationResult(transform, str(arrays["failure"]), float(arrays["moved_mm"]))
