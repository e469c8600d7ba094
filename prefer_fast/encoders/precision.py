"""Which number types the towers compute in."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from prefer_fast.choices import Precision
from prefer_fast.encoders import onednn
from prefer_fast.errors import PreferError
from prefer_fast.ops.accumulation import exact_convolutions, exact_products

log = logging.getLogger("prefer_fast")

# Of an image tower's first layer. A flat colour repeats one rounding error over a whole drawing,
# so 16 bits there cost more accuracy than in all the other layers together.
INPUT_DTYPE = torch.float32


def tower_dtypes(
    precision: Precision, device: torch.device, plain_vit: bool
) -> tuple[torch.dtype, torch.dtype]:
    """What the text tower and the image tower compute in."""
    if precision == "int8" and not onednn.serves(device, torch.int8):
        lack = "on a GPU, use float16" if device.type == "cuda" else "use auto on this one"
        raise PreferError(f"precision int8 needs a CPU with AVX-512 VNNI; {lack}")
    if precision != "auto":
        return getattr(torch, precision), getattr(torch, precision)
    if device.type == "cuda":
        return torch.float16, torch.float16
    # A CPU's fast type is bfloat16. It changes one ResNet answer in 30, and in the text tower
    # its rounding would be stored in the classifier for good.
    fast = plain_vit and torch.cpu._is_avx512_bf16_supported()
    return torch.float32, torch.bfloat16 if fast else torch.float32


def attention_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a tower's attention computes in, which is never int8."""
    if dtype != torch.int8:
        return dtype
    fast = torch.cpu._is_avx512_bf16_supported() and onednn.serves(
        torch.device("cpu"), torch.bfloat16
    )
    return torch.bfloat16 if fast else torch.float32


def without_int8(dtype: torch.dtype, tower: str) -> torch.dtype:
    """For a tower that is not a plain transformer."""
    if dtype != torch.int8:
        return dtype
    log.warning("this model's %s tower has no int8 form, so it computes in float32", tower)
    return torch.float32


@contextmanager
def own_precision(device: torch.device) -> Iterator[None]:
    """Keep the caller's autocast, and TF32, away from a tower."""
    with (
        torch.autocast(device.type, enabled=False),
        exact_products(device),
        exact_convolutions(device),
    ):
        yield


def autocast_to(dtype: torch.dtype, device: torch.device) -> torch.autocast:
    """For the towers that run through open_clip, whose weights stay in float32."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)
