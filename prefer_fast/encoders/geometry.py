"""How a picture is brought to a model's square."""

from dataclasses import dataclass
from typing import Any

from PIL import Image

_OPEN_CLIP_RESAMPLING = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclass(frozen=True)
class Geometry:
    """A resize and a centre crop, to the pixel as torchvision or transformers does them."""

    shortest_edge: int | None
    size: tuple[int, int]  # width and height, where there is no shortest edge
    resample: int
    side: int
    rounds_down: bool  # where the crop cannot be centred; torchvision rounds to even

    @classmethod
    def of_open_clip(cls, settings: dict[str, Any]) -> "Geometry | None":
        """From `preprocessing_of`. None for an oblong input, or one that is padded."""
        (side, width), mode = settings["size"], settings["resize_mode"]
        if side != width or mode not in ("shortest", "squash"):
            return None
        resample = _OPEN_CLIP_RESAMPLING.get(settings["interpolation"], Image.Resampling.BICUBIC)
        return cls(side if mode == "shortest" else None, (side, side), resample, side, False)

    @property
    def is_usual(self) -> bool:
        """Whether open_clip's own settings describe it, but for the rounding."""
        fits = self.shortest_edge == self.side or self.size == (self.side, self.side)
        return fits and self.resample in _OPEN_CLIP_RESAMPLING.values()

    def __call__(self, image: Image.Image) -> Image.Image:
        size = self.size
        if edge := self.shortest_edge:
            size = edge * image.width // min(image.size), edge * image.height // min(image.size)
        spare = (length - self.side for length in size)
        left, top = (extra // 2 if self.rounds_down else round(extra / 2) for extra in spare)
        resized = image.resize(size, self.resample)
        return resized.crop((left, top, left + self.side, top + self.side))
