"""From image files to the tower's input: cropped as bytes on threads, normalised on the device."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefer_fast.encoders.cores import on_one_core
from prefer_fast.encoders.geometry import Geometry
from prefer_fast.errors import PreferError
from prefer_fast.images import load_image
from prefer_fast.images.decode import Resize

# The least that keeps RN50's mean cosine to the full decode above 0.9995 on large photographs.
_DECODED_OVER_USED = 4


def preprocessing_of(model: Any) -> dict[str, Any]:
    """The fields of a `PreprocessCfg`, each in one spelling, since they are also hashed."""
    from open_clip.transform import PreprocessCfg

    settings = {"size": model.visual.image_size, **getattr(model.visual, "preprocess_cfg", {})}
    config = PreprocessCfg(**settings)
    return {
        "size": tuple(np.broadcast_to(config.size, 2).tolist()),
        "mean": tuple(np.broadcast_to(config.mean, 3).astype(float).tolist()),
        "std": tuple(np.broadcast_to(config.std, 3).astype(float).tolist()),
        "interpolation": config.interpolation,
        "resize_mode": config.resize_mode,
        "fill_color": config.fill_color,
    }


def _open_clips_own(settings: dict[str, Any]) -> Resize:
    from open_clip.transform import PreprocessCfg, image_transform_v2

    transform = image_transform_v2(PreprocessCfg(**settings), False)
    del transform.transforms[-2:]  # making a tensor and normalising it
    return transform


class Preprocessor:
    def __init__(
        self, settings: dict[str, Any], geometry: Geometry | None, device: torch.device, exact: bool
    ) -> None:
        """A `geometry` replaces that of `settings`. Unless `exact`, big JPEGs are decoded small."""
        self._resize = geometry or Geometry.of_open_clip(settings) or _open_clips_own(settings)
        self.height, self.width = settings["size"]
        self.least_side = None if exact else _DECODED_OVER_USED * max(self.height, self.width)
        self.device = device
        # For a whole row of pixels, as a CPU is slow over a last dimension of three.
        self.mean, self.std = (
            torch.tensor(values, dtype=torch.float32, device=device).expand(self.width, 3) * 255
            for values in (settings["mean"], settings["std"])
        )

    def crop(self, source: Any) -> np.ndarray | str:
        """uint8 [H, W, 3], or why the image could not be read."""
        try:
            return np.asarray(load_image(source, self._resize, self.least_side))
        except PreferError as error:
            return str(error)

    def batch(self, crops: list[np.ndarray]) -> Tensor:
        """float32 [B, 3, H, W] on the device. The copy overlaps the device's earlier work."""
        shape, pinned = (len(crops), self.height, self.width, 3), self.device.type == "cuda"
        staged = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        np.stack(crops, out=staged.numpy())
        pixels = staged.to(self.device, non_blocking=True)
        return on_one_core(self._normalise, pixels).permute(0, 3, 1, 2)

    def _normalise(self, pixels: Tensor) -> Tensor:
        return pixels.float().sub_(self.mean).div_(self.std)
