"""Planning of tasks on disk, with defaults for tests."""

import autoseg


def plan_dataset(dataset_root, work_directory, **options):
    return autoseg.plan(dataset_root, **{"budget": "1min", "profile": "laptop", "workdir": work_directory, **options})
