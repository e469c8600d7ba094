"""The image tower in OpenVINO, which is an optional baseline, as is NNCF for its int8."""

import os
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Both would otherwise report their use to Intel, from the moment that they are imported.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

# OpenVINO is timed both ways, with these images to a request, and its better one counts.
MODES = {"LATENCY": 8, "THROUGHPUT": 2}


def runs_on(device: torch.device) -> bool:
    return device.type == "cpu" and all(map(find_spec, ("openvino", "nncf")))


def rivals(
    visual: torch.nn.Module, pixels: Tensor, dtype: torch.dtype
) -> dict[str, dict[str, "OpenVinoTower"]]:
    """By type and then by mode: OpenVINO in our `dtype`, and for int8 in bfloat16 as well."""
    names = {torch.float32: ["float32"], torch.int8: ["bfloat16", "int8"]}.get(dtype, ["bfloat16"])
    models = {name: convert(visual, pixels, name == "int8") for name in names}
    return {
        name: {mode: OpenVinoTower(model, mode, name != "float32") for mode in MODES}
        for name, model in models.items()
    }


def convert(visual: torch.nn.Module, pixels: Tensor, int8: bool) -> Any:
    """An OpenVINO model. For int8, `pixels` are its calibration data."""
    import openvino

    model = openvino.convert_model(visual, example_input=pixels[:2], input=[-1, *pixels.shape[1:]])
    if not int8:
        return model
    import nncf

    kind = nncf.ModelType.TRANSFORMER if hasattr(visual, "transformer") else None
    samples = nncf.Dataset(list(pixels.numpy()[:, None]))
    return nncf.quantize(model, samples, subset_size=len(pixels), model_type=kind)


class OpenVinoTower:
    """Pixels [N, 3, H, W] to features [N, F], with a fixed shape and torch's number of threads."""

    def __init__(self, model: Any, mode: str, bfloat16: bool) -> None:
        import openvino

        self.batch, model = MODES[mode], model.clone()
        model.reshape([self.batch, *model.input().partial_shape[1:].to_shape()])
        settings = {
            "PERFORMANCE_HINT": mode,
            "INFERENCE_NUM_THREADS": torch.get_num_threads(),
            "INFERENCE_PRECISION_HINT": "bf16" if bfloat16 else "f32",
        }
        self.queue = openvino.AsyncInferQueue(openvino.compile_model(model, "CPU", settings))
        self.queue.set_callback(
            lambda request, out: np.copyto(out, request.get_output_tensor().data)
        )
        self.channels = model.output().shape[1]

    def __call__(self, pixels: Tensor) -> Tensor:
        """N must be a whole number of requests."""
        features = torch.empty(len(pixels), self.channels)
        for own, out in zip(pixels.split(self.batch), features.split(self.batch), strict=True):
            self.queue.start_async(own.numpy(), out.numpy(), share_inputs=True)
        self.queue.wait_all()
        return features
