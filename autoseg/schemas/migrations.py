"""Migrations of stored formats: pure functions on JSON values, with no heavy imports.

Documents are migrated in memory on read and never rewritten, because file digests link the task, the selection and
the bundle. To rename, move or remove a key, append a function to the format's entry in `_MIGRATIONS`, which increments
its version. A new field with a default needs no migration.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from autoseg.core.errors import InputError
from autoseg.core.files import read_json

Migration = Callable[[Any], Any]


def get_current_version(format_name: str) -> int:
    return len(_MIGRATIONS.get(format_name, ())) + 1


def read_document(path: Path, format_name: str) -> dict[str, Any]:
    """Read and migrate a document without validating it."""
    return migrate_document(read_json(path), format_name, path)


def migrate_document(value: Any, format_name: str, source: object) -> dict[str, Any]:
    """Return the fields of `value` with the keys of the current version, without "format" and "version".

    Raises:
        InputError: `value` has another format, or an unsupported version. The message names `source`.
    """
    if not isinstance(value, dict) or value.get("format") != format_name:
        raise InputError(f'{source} is not in the format "{format_name}".')
    version, current_version = str(value.get("version")), get_current_version(format_name)
    if version not in map(str, range(1, current_version + 1)):
        remedy = "Upgrade autoseg to open it." if version.isdecimal() and version != "0" else 'Correct "version".'
        raise InputError(
            f"{source} is {format_name} version {version}, but this release reads up to version {current_version}. "
            f"{remedy}"
        )
    fields = {key: item for key, item in value.items() if key not in ("format", "version")}
    for migration in _MIGRATIONS.get(format_name, ())[int(version) - 1 :]:
        fields = migration(fields)
    return fields


def _build_key_map(unchanged_keys: str = "", **renamed_keys: str) -> dict[str, str]:
    return {key: key for key in unchanged_keys.split()} | renamed_keys


# By class name: every key that version 1 had, and its name in version 2. `versioning.compute_config_hash` inverts
# this table, so do not list fields that were added later.
VERSION_1_KEYS = {
    "Structure": _build_key_map("name value region group", mirror="contralateral"),
    "Channel": _build_key_map("name optional"),
    "ChannelConfig": _build_key_map("name optional modality registration", normalisation="normalization"),
    "NormalizationConfig": _build_key_map(
        "scale clahe", centre="center", clip="clip_range", compress="asinh", whole_scan="include_background"
    ),
    "ClaheConfig": _build_key_map("clip_limit", tiles="tile_count", bins="bin_count"),
    "RegistrationConfig": _build_key_map(
        "group",
        kind="transform_type",
        iterations="iteration_count",
        samples="sample_count",
        shrink="shrink_factors",
        grid_mm="grid_spacing_mm",
        rigidity="rigidity_weight",
        coarse_mm="coarse_grid_spacing_mm",
    ),
    "GridConfig": _build_key_map(
        "axes spacing",
        slices_first="slice_axis_first",
        keep_slices="keep_slice_spacing",
        tolerance="spacing_tolerance",
        crop="crop_size",
    ),
    "LevelConfig": _build_key_map("stride", width="feature_count", kernel="kernel_size", blocks="block_count"),
    "NetworkConfig": _build_key_map(
        "levels dilations activation downsampling",
        dimensions="spatial_dims",
        neighbours="context_slice_count",
        summed_bottleneck="sum_bottleneck_outputs",
        decoder_blocks="decoder_block_count",
        shortcuts="skip_connection",
        initial_scale="weight_init_scale",
        absorbed="merged_output_indices",
    ),
    "AugmentationConfig": _build_key_map(
        "mirror_axes rotation_degrees shear_degrees",
        right_angles="rotate_90",
        warp_share="affine_probability",
        zoom="max_zoom",
        shift="shift_fraction",
        crop="crop_fraction",
        intensity="intensity_strength",
        gains="channel_gains",
        padding_share="padding_probability",
        truncation_share="truncation_probability",
        channel_dropout="channel_dropout_probability",
    ),
    "LossConfig": _build_key_map(
        "focal_gamma tversky_alpha tversky_beta smoothing",
        cross_entropy="cross_entropy_weight",
        focal="focal_weight",
        dice="dice_weight",
        tversky="tversky_weight",
        squared="squared_denominator",
        with_background="include_background",
        sporadic="skip_dice_if_absent",
    ),
    "OptimizerConfig": _build_key_map(
        "momentum weight_decay adam_betas linear_decay",
        muon_rate="muon_learning_rate",
        adam_rate="adam_learning_rate",
        warm_up_steps="warmup_steps",
    ),
    "ValidationConfig": _build_key_map(
        every_steps="interval_steps",
        decay="learning_rate_decay_factor",
        decay_after="decay_validation_count",
        stop_after="early_stopping_validation_count",
    ),
    "StageConfig": _build_key_map(
        "steps augmentation loss validation",
        optimiser="optimizer",
        frozen_share="frozen_batch_norm_fraction",
        eased_share="reduced_augmentation_fraction",
        averaged_share="weight_averaging_fraction",
    ),
    # Instead of "stages", version 1 had the keys of the first stage here, and "later_stages".
    "TrainingConfig": _build_key_map(
        "patches_per_case stages",
        patch="patch_size",
        batch="batch_size",
        foreground_share="foreground_probability",
        sweep="grid_sampling",
        start="initial_weights_digest",
    ),
    "InferenceConfig": _build_key_map(
        tile_voxels="max_tile_voxels",
        overlap="window_overlap",
        mirror="mirror_tta",
        patches="min_window_count",
        largest_component="keep_largest_component",
    ),
    "Configuration": _build_key_map("grid network training inference"),
    # Version 1 nested the keys of Configuration under "configuration".
    "ModelConfig": _build_key_map("channels structures grid network training inference", numbering="source_channels"),
    "Plan": _build_key_map(
        "channels structures configurations recommended estimates folds leaked_cases",
        reasons="rationale",
        numbering="source_channels",
        unregistered="unregistered_cases",
    ),
    "DeviceProfile": _build_key_map(
        "name memory_gb seconds_per_step seconds_per_teraflop seconds_per_gigavalue bytes_per_value method",
        kind="device_type",
    ),
    "SourceModelInfo": _build_key_map("digest", scans="scan_digests"),
    "PlanningOptions": _build_key_map("budget_seconds profile channels preset registration source", ranks="world_size"),
    "CurvePoint": _build_key_map("step seconds loss dice validation_dice"),
}


# The combinators pass a value of an unexpected type through, so that validation reports it with its key.


def _map_object(key_map: Mapping[str, str], /, **field_migrations: Migration) -> Migration:
    """Rename the keys of an object, then apply `field_migrations`, which are named by the new keys."""

    def migrate_object(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        fields = {key_map.get(key, key): item for key, item in value.items()}
        for old_key, new_key in key_map.items():
            if old_key != new_key and old_key in value and new_key in value:  # neither may silently win
                fields[_mark_invalid_key(new_key)] = value[new_key]
        return fields | {key: migration(fields[key]) for key, migration in field_migrations.items() if key in fields}

    return migrate_object


def _mark_invalid_key(key: str) -> str:
    """Return a name that validation rejects, for a version-2 key that conflicts with a version-1 key."""
    return f"{key} (requires version 2)"


def _map_list(migration: Migration) -> Migration:
    return lambda value: list(map(migration, value)) if isinstance(value, list) else value


def _map_values(migration: Migration) -> Migration:
    return lambda value: {key: migration(item) for key, item in value.items()} if isinstance(value, dict) else value


def _map_schema(schema_name: str, /, **field_migrations: Migration) -> Migration:
    return _map_object(VERSION_1_KEYS[schema_name], **field_migrations)


# Version 1 to version 2.

_migrate_structures_v1 = _map_list(_map_schema("Structure"))
_migrate_channels_v1 = _map_list(
    _map_schema(
        "ChannelConfig",
        normalization=_map_schema("NormalizationConfig", clahe=_map_schema("ClaheConfig")),
        registration=_map_schema("RegistrationConfig"),
    )
)
_migrate_stage_v1 = _map_schema(
    "StageConfig",
    augmentation=_map_schema("AugmentationConfig"),
    loss=_map_schema("LossConfig"),
    optimizer=_map_schema("OptimizerConfig"),
    validation=_map_schema("ValidationConfig"),
)


def _migrate_training_v1(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    fields = dict(value)
    first_stage = {key: fields.pop(key) for key in VERSION_1_KEYS["StageConfig"] if key in fields}
    later_stages = fields.pop("later_stages", [])
    stages = [first_stage, *later_stages] if isinstance(later_stages, list) else later_stages
    if "stages" in fields:
        fields[_mark_invalid_key("stages")] = fields.pop("stages")
    return _map_schema("TrainingConfig", stages=_map_list(_migrate_stage_v1))(fields | {"stages": stages})


_migrate_configuration_v1 = _map_schema(
    "Configuration",
    grid=_map_schema("GridConfig"),
    network=_map_schema("NetworkConfig", levels=_map_list(_map_schema("LevelConfig"))),
    training=_migrate_training_v1,
    inference=_map_schema("InferenceConfig"),
)


def _migrate_model_config_v1(value: Any) -> Any:
    if not isinstance(value, dict) or not isinstance(value.get("configuration"), dict):
        return value
    fields = _map_schema("ModelConfig", channels=_migrate_channels_v1, structures=_migrate_structures_v1)(value)
    configuration = fields.pop("configuration")
    return fields | _migrate_configuration_v1(configuration)


_migrate_plan_v1 = _map_schema(
    "Plan",
    channels=_migrate_channels_v1,
    structures=_migrate_structures_v1,
    configurations=_map_values(_migrate_configuration_v1),
)
_migrate_run_v1 = _map_object(
    {"recipe": "config", "held_out_cases": "validation_cases"}, config=_migrate_model_config_v1
)
_migrate_profile_v1 = _map_schema("DeviceProfile")
_migrate_task_v1 = _map_object(
    {
        "dataset": "dataset_path",
        "dataset_from_task": "relative_dataset_path",
        "settings": "options",
        "data_key": "data_hash",
        "cases": "case_hashes",
        "description_digest": "metadata_digest",
    },
    options=_map_schema("PlanningOptions", profile=_migrate_profile_v1, source=_map_schema("SourceModelInfo")),
)
_migrate_checkpoint_v1 = _map_object(
    {},
    stage=_map_object({"number": "index", "since_best": "validations_since_best", "rate_scale": "learning_rate_scale"}),
)
_migrate_provenance_v1 = _map_object({"model": "model_hash", "job": "input_hash"}, structures=_migrate_structures_v1)
_migrate_case_fingerprint_v1 = _map_object(
    {"key": "content_hash"},
    channels=_map_values(_map_object({"signal": "signal_percentiles", "foreground": "foreground_percentiles"})),
    structures=_map_values(
        _map_object({"ml": "volume_ml", "extent": "extent_mm", "chord": "mean_thickness_mm", "offset": "offset_mm"})
    ),
)
_migrate_fingerprint_v1 = _map_object(
    {}, structures=_migrate_structures_v1, cases=_map_values(_migrate_case_fingerprint_v1)
)
_migrate_channel_statistics_v1 = _map_object(
    {
        "voxel_mm": "voxel_size_mm",
        "thickest_mm": "max_spacing_mm",
        "longest_mm": "max_extent_mm",
        "soft_tissue": "soft_tissue_hu",
        "spread": "intensity_spread",
        "high": "percentile_99",
        "air_share": "air_fraction",
        "histogram": "histogram_features",
    }
)
_migrate_model_v1 = _map_object(
    {
        "recipe": "config",
        "expectations": "training_statistics",
        "volumes": "volume_statistics",
        "held_out": "calibration_samples",
    },
    config=_migrate_model_config_v1,
    training_statistics=_map_object(
        {"brighter": "brighter_pairs"}, channels=_map_values(_migrate_channel_statistics_v1)
    ),
    volume_statistics=_map_values(_map_object({"presence": "presence_fraction"})),
)

# By format name: item i migrates version i + 1 to version i + 2. A format that is not listed is at version 1.
_MIGRATIONS: dict[str, tuple[Migration, ...]] = {
    "autoseg-checkpoint": (_migrate_checkpoint_v1,),
    "autoseg-fingerprint": (_migrate_fingerprint_v1,),
    "autoseg-model": (_migrate_model_v1,),
    "autoseg-plan": (_migrate_plan_v1,),
    "autoseg-profile": (_migrate_profile_v1,),
    "autoseg-receipt": (_migrate_provenance_v1,),
    "autoseg-run": (_migrate_run_v1,),
    "autoseg-task": (_migrate_task_v1,),
}
