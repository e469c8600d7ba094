"""Which number types the towers compute in."""

import torch

from prefer_fast.choices import Precision


def tower_dtypes(
    precision: Precision, device: torch.device, plain_vit: bool
) -> tuple[torch.dtype, torch.dtype]:
    """What the text tower and the image tower compute in."""
    if precision != "auto":
        return getattr(torch, precision), getattr(torch, precision)
    if device.type == "cuda":
        return torch.float16, torch.float16
    # A CPU's fast type is bfloat16. It changes one ResNet answer in twenty, and in the text tower
    # its rounding would be stored in the classifier for good.
    fast = plain_vit and torch.cpu._is_avx512_bf16_supported()
    return torch.float32, torch.bfloat16 if fast else torch.float32
