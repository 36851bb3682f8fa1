"""Run either tool's command on one nnU-Net model.

python -m speed_steps.nnunet_model_steps write|write_planned|TOOL [MODEL]

Only the first windows run through the network. The others get a copy of the last output, and their time is
extrapolated from the fastest that ran. Everything else in the command runs in full.
"""

import atexit
import json
import sys
from pathlib import Path
from typing import Any

from timing import TimedProcess, read_clock

MODEL_DIRECTORY = Path("results/Dataset901_Default/nnUNetTrainer__nnUNetPlans__3d_fullres")
PLANNED_MODEL_DIRECTORY = Path("results/Dataset900_Chest/nnUNetTrainer__nnUNetPlans_torchres__3d_fullres")
_TIMED_WINDOW_COUNT = 3
# The usual result of nnU-Net's planner for a large CT, with the faster of its two resampling functions.
_ARGUMENTS = {
    "n_stages": 6,
    "features_per_stage": [32, 64, 128, 256, 320, 320],
    "kernel_sizes": [[3, 3, 3]] * 6,
    "strides": [[1, 1, 1]] + [[2, 2, 2]] * 5,
    "n_conv_per_stage": [2] * 6,
    "n_conv_per_stage_decoder": [2] * 5,
    "conv_bias": True,
    "norm_op_kwargs": {"eps": 1e-5, "affine": True},
    "nonlin_kwargs": {"inplace": True},
}


def write_model() -> None:
    import torch
    from chest_phantom import ORGANS
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    from autoseg.core.files import write_json
    from speed_steps.generate_ct import TRAINING_GRID

    torch.manual_seed(0)
    layers = {"conv_op": torch.nn.Conv3d, "norm_op": torch.nn.InstanceNorm3d, "nonlin": torch.nn.LeakyReLU}
    network = PlainConvUNet(1, num_classes=len(ORGANS) + 1, **_ARGUMENTS, **layers)
    configuration: dict[str, Any] = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": [128] * 3,
        "spacing": TRAINING_GRID[1],
        "normalization_schemes": ["CTNormalization"],
        "use_mask_for_norm": [False],
        "architecture": {
            "network_class_name": f"{PlainConvUNet.__module__}.PlainConvUNet",
            "arch_kwargs": _ARGUMENTS | {key: f"torch.nn.{layer.__name__}" for key, layer in layers.items()},
            "_kw_requires_import": list(layers),
        },
    }
    for name in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{name}"] = "resample_torch_fornnunet"
        configuration[f"resampling_fn_{name}_kwargs"] = {"is_seg": name == "seg", "force_separate_z": False}
    # The clip range includes the noise in air, so that no window is constant.
    intensities = {"mean": -500, "std": 400, "percentile_00_5": -1024, "percentile_99_5": 300}
    plans = {
        "dataset_name": MODEL_DIRECTORY.parent.name,
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "label_manager": "LabelManager",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "original_median_spacing_after_transp": TRAINING_GRID[1],
        "foreground_intensity_properties_per_channel": {"0": intensities},
        "configurations": {"3d_fullres": configuration},
    }
    labels = {name: value for value, name in enumerate(["background", *ORGANS])}
    write_json(MODEL_DIRECTORY / "plans.json", plans)
    write_json(
        MODEL_DIRECTORY / "dataset.json", {"channel_names": {"0": "CT"}, "labels": labels, "file_ending": ".nii.gz"}
    )
    save_checkpoint(network, MODEL_DIRECTORY)


def write_planned_model() -> None:
    """Write the network that nnU-Net has planned for the chest CTs. Run this in nnU-Net's environment."""
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    PLANNED_MODEL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    source = Path("preprocessed/Dataset900_Chest")
    dataset = json.loads((source / "dataset.json").copy(PLANNED_MODEL_DIRECTORY / "dataset.json").read_text())
    plans = PlansManager(str((source / "nnUNetPlans_torchres.json").copy(PLANNED_MODEL_DIRECTORY / "plans.json")))
    configuration, output_count = plans.get_configuration("3d_fullres"), len(dataset["labels"])
    network = nnUNetTrainer.build_network_architecture(plans, configuration, 1, output_count, False)
    save_checkpoint(network, PLANNED_MODEL_DIRECTORY)


def save_checkpoint(network: Any, model_directory: Path) -> None:
    """The weights are untrained. A bias makes the background win almost everywhere, as it does in a real scan."""
    import torch

    network.decoder.seg_layers[-1].bias.detach()[0] = 4
    (model_directory / "fold_0").mkdir(exist_ok=True)
    header = {"trainer_name": "nnUNetTrainer", "init_args": {"configuration": "3d_fullres"}}
    torch.save(header | {"network_weights": network.state_dict()}, model_directory / "fold_0/checkpoint_final.pth")


def patch_network(network_class: Any) -> None:
    seconds, outputs, forward = [], [], network_class.forward

    def run_or_copy(self: Any, batch: Any) -> Any:
        start_time = read_clock()
        if len(seconds) < _TIMED_WINDOW_COUNT:
            outputs[:] = [forward(self, batch)]
        output = outputs[0].clone()
        seconds.append(read_clock() - start_time)
        return output

    def print_measurements() -> None:
        window_seconds = min(seconds[:_TIMED_WINDOW_COUNT])
        print(json.dumps({"windows": len(seconds), "window seconds": window_seconds, "network seconds": sum(seconds)}))

    network_class.forward = run_or_copy
    atexit.register(print_measurements)


def extrapolate_seconds(run: TimedProcess) -> float:
    """Return the time that the command would have taken with every window run through the network."""
    measurements = run.measurements
    return run.seconds - measurements["network seconds"] + measurements["windows"] * measurements["window seconds"]


def run_autoseg() -> None:
    from autoseg.cli.main import main
    from autoseg.networks.dynamic_unet import DynamicUNet

    patch_network(DynamicUNet)
    sys.argv = ["autoseg", "predict", "-i", "scan", "-o", "out", "-m", str(MODEL_DIRECTORY), "--device", "cpu"]
    main()


def run_nnunet(is_streaming: bool, model_directory: str = str(MODEL_DIRECTORY)) -> None:
    """Preprocess and export in this process, which is faster for one case than starting workers."""
    import torch
    from dynamic_network_architectures.architectures.unet import PlainConvUNet

    if is_streaming:  # nnU-Net 2.9
        from nnunetv2.inference.predict_streaming import nnUNetPredictorStreaming as Predictor
    else:
        from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor as Predictor
    patch_network(PlainConvUNet)
    predictor = Predictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(model_directory, [0], "checkpoint_final.pth")
    Path("out").mkdir()
    if is_streaming:
        predictor.predict_from_files_streaming("scan", "out", num_processes_preprocessing=0, num_processes_export=0)
    else:
        predictor.predict_from_files_sequential("scan", "out")


if __name__ == "__main__":
    if sys.argv[1] in ("nnunet", "streaming"):
        run_nnunet(sys.argv[1] == "streaming", *sys.argv[2:])
    else:
        {"write": write_model, "write_planned": write_planned_model, "autoseg": run_autoseg}[sys.argv[1]]()
