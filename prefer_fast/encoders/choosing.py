"""From whatever a caller gives as a model to an `Encoder` on a device."""

from typing import TypeAlias

import torch

from prefer_fast.choices import Precision
from prefer_fast.encoders.encoder import Encoder
from prefer_fast.encoders.own_encoders import EncoderProtocol, OwnEncoder
from prefer_fast.errors import PreferError
from prefer_fast.runtime.devices import DeviceLike, resolve_device
from prefer_fast.runtime.distributed import World
from prefer_fast.runtime.files import PathLike

ModelSource: TypeAlias = PathLike | torch.nn.Module | Encoder | EncoderProtocol


def device_for(
    model: ModelSource | None, device: DeviceLike, world: World | None = None
) -> torch.device:
    """Work happens where the caller's model already is, unless they say otherwise."""
    if isinstance(model, Encoder):
        return model.device if device is None else resolve_device(device)
    device = world.device(device) if world else device
    if device is None and isinstance(model, torch.nn.Module):
        device = next((parameter.device for parameter in model.parameters()), None)
    return resolve_device(device)


def as_encoder(model: ModelSource, device: torch.device, precision: Precision) -> Encoder:
    if isinstance(model, Encoder):
        if model.device != device or precision not in ("auto", model.precision):
            raise PreferError(
                "an Encoder has its own device and precision; give those to the Encoder"
            )
        return model
    if not isinstance(model, EncoderProtocol):
        return Encoder(model, device=device, precision=precision)
    if precision != "auto":
        raise PreferError("an encoder of your own computes in its own precision")
    return OwnEncoder(model, device)
