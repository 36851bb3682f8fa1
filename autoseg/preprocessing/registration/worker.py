"""A script that runs Elastix once, on the files in its working directory.

Elastix has a process-wide random generator and log, and writes into the working directory. In a separate,
single-threaded process its result depends only on its input files.
"""

import json
from pathlib import Path

import numpy as np

IMAGES_FILE = "images.npz"
PARAMETERS_FILE = "parameters.json"
RESULT_FILE = "result.json"


def main() -> None:
    import SimpleITK as sitk  # the parent process imports this module only for its path and constants

    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    arrays, parameters = np.load(IMAGES_FILE), json.loads(Path(PARAMETERS_FILE).read_text())

    def to_image(array: np.ndarray) -> sitk.Image:
        image = sitk.GetImageFromArray(array, isVector=False)
        image.SetSpacing(arrays["spacing"].tolist())
        return image

    elastix = sitk.ElastixImageFilter()
    elastix.LogToConsoleOff()
    elastix.LogToFileOn()
    elastix.SetOutputDirectory(".")
    elastix.SetNumberOfThreads(1)
    elastix.SetParameterMap(parameters)
    images = arrays["images"]
    moving_masks, fixed_masks = arrays["moving_masks"].view(np.uint8), arrays["fixed_masks"].view(np.uint8)
    # Every metric requires an image pair, even a penalty term that reads no image.
    for metric_index in range(len(parameters["Metric"])):
        channel = min(metric_index, len(fixed_masks) - 1)
        elastix.AddFixedImage(to_image(images[0]))
        elastix.AddFixedMask(to_image(fixed_masks[channel]))
        elastix.AddMovingImage(to_image(images[channel + 1]))
        elastix.AddMovingMask(to_image(moving_masks[channel]))
    try:
        elastix.Execute()
    except RuntimeError:
        return  # the parent reads the cause from elastix.log
    Path(RESULT_FILE).write_text(json.dumps(dict(elastix.GetTransformParameterMap(0))))


if __name__ == "__main__":
    main()
