"""The output directory of `evaluate`, in which only autoseg's own, unedited files are replaced."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from autoseg.core.errors import InputError
from autoseg.core.files import compute_file_digest, has_digest, read_json, write_json
from autoseg.evaluation.differences import DIFFERENCES_FILE
from autoseg.evaluation.prediction_comparison import COMPARISON_FILE, PredictionComparison
from autoseg.evaluation.summary import CASES_FILE, SUMMARY_FILE, Summary
from autoseg.reporting.page import REPORT_FILE, REPORT_SIGNATURE

# The digest of each written file, by its relative path.
_MANIFEST_FILE = ".autoseg-evaluation.json"

# By file name: what the first kilobyte of an output contains.
_SIGNATURES = {
    CASES_FILE: b"case,structure,dice,hd95_mm,hd_mm,mean_surface_distance_mm,",
    SUMMARY_FILE: f'"{Summary.FORMAT}"'.encode(),
    DIFFERENCES_FILE: b"first,second,structure,metric,mean,low,high",
    COMPARISON_FILE: f'"{PredictionComparison.FORMAT}"'.encode(),
    REPORT_FILE: REPORT_SIGNATURE,
}


class EvaluationDirectory:
    """`subdirectories` has one name per set of predictions in a comparison, and is empty otherwise."""

    def __init__(self, path: Path, subdirectories: Sequence[str], overwrite: bool) -> None:
        self.path = path
        self.result_directories = [path / name for name in subdirectories] or [path]
        names = (CASES_FILE, SUMMARY_FILE, REPORT_FILE)
        self._output_paths = [directory / name for directory in self.result_directories for name in names]
        if subdirectories:
            self._output_paths += [path / name for name in (DIFFERENCES_FILE, COMPARISON_FILE, REPORT_FILE)]
        for directory in {path, *self.result_directories}:
            _check_directory(directory)
        self._digests = self._read_manifest()
        for output_path in () if overwrite else self._output_paths:
            self._check_replaceable(output_path)

    @contextmanager
    def record_outputs(self) -> Iterator[None]:
        """Write the outputs in this context. It removes the unedited outputs of another call, which would be stale."""
        for path, digest in self._digests.items():
            if path not in self._output_paths and has_digest(path, digest):
                path.unlink()
                with suppress(OSError):  # the directory is not empty
                    path.parent.rmdir()
        # Otherwise, the files of an interrupted call would appear to be edited.
        (self.path / _MANIFEST_FILE).unlink(missing_ok=True)
        yield
        digests = {path: digest for path, digest in self._digests.items() if path.exists()}
        digests |= {path: compute_file_digest(path) for path in self._output_paths}
        write_json(
            self.path / _MANIFEST_FILE,
            {path.relative_to(self.path).as_posix(): digest for path, digest in digests.items()},
        )

    def _read_manifest(self) -> dict[Path, str]:
        manifest_path = self.path / _MANIFEST_FILE
        manifest = read_json(manifest_path) if manifest_path.exists() else {}
        if not isinstance(manifest, dict) or not all(map(_is_output_name, manifest)):
            raise InputError(f"{manifest_path} is not a list of the outputs of `evaluate`. Delete it.")
        return {self.path / name: digest for name, digest in manifest.items()}

    def _check_replaceable(self, path: Path) -> None:
        if not path.is_file():
            return
        with path.open("rb") as file:
            header = file.read(1024)
        if header and _SIGNATURES[path.name] not in header:
            problem = "exists, and `evaluate` did not write it"
        elif path in self._digests and not has_digest(path, self._digests[path]):
            problem = "has been edited since `evaluate` wrote it"
        else:
            return
        raise InputError(f"{path} {problem}. Choose another directory with -o, or pass --overwrite to replace it.")


def _is_output_name(name: str) -> bool:
    path = PurePosixPath(name)
    return path.name in _SIGNATURES and not Path(name).anchor and ".." not in Path(name).parts


def _check_directory(directory: Path) -> None:
    """Results in the work directory belong to other commands, so not even `overwrite` replaces them."""
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Choose an output directory with -o.")
    if (directory / "run.json").exists() or (directory / "selection.json").exists():
        raise InputError(f"{directory} contains the {CASES_FILE} of training. Choose another directory with -o.")
    if (directory / "task.json").exists():
        raise InputError(
            f"{directory} is a task directory, whose {REPORT_FILE} would be overwritten. "
            "Choose another directory with -o."
        )
