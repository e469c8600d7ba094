"""What a user could do with open_clip alone. Run as a module, it is the README loop as a script."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import open_clip
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset


def load(name: str, device: torch.device) -> tuple[Any, Any]:
    """The model and its preprocessing, from one of our exact names."""
    parts = [name] if ":" in name else name.split("/", 1)
    model, preprocess = open_clip.create_model_from_pretrained(*parts, device=device)
    return model.eval(), preprocess


class TrimmedText:
    """A model for open_clip's builder that skips the padding after a batch's longest prompt."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, text: Tensor) -> Tensor:
        model, ends = self.model, text.argmax(1)
        length = int(ends.max()) + 1
        x = model.token_embedding(text[:, :length]) + model.positional_embedding[:length]
        x = x.to(model.transformer.get_cast_dtype())
        x = model.transformer(x, attn_mask=model.attn_mask[:length, :length])
        features = model.ln_final(x[torch.arange(len(x)), ends]) @ model.text_projection
        return torch.nn.functional.normalize(features, dim=1)


def zero_shot_matrix(
    model: Any, names: Sequence[str], templates: Sequence[Any], device: torch.device, classes: int
) -> Tensor:
    """[F, C] from open_clip's builder, with a fresh tokenizer and `classes` to a batch."""
    tokenizer = open_clip.SimpleTokenizer()
    return open_clip.build_zero_shot_classifier(model, tokenizer, names, templates, classes, device)


def pixels_of(paths: Sequence[Path], preprocess: Any) -> Tensor:
    return torch.stack([preprocess(Image.open(path)) for path in paths])


def _top_1(features: Tensor, matrix: Tensor) -> Tensor:
    unit = torch.nn.functional.normalize(features.float(), dim=1)
    return (100 * unit @ matrix).softmax(1).topk(min(5, matrix.shape[1])).indices[:, 0]


@torch.no_grad()
def readme_loop(model: Any, preprocess: Any, paths: Sequence[Path], matrix: Tensor) -> Tensor:
    """Each image's best class [N]. As in open_clip's README, autocast applies to CUDA only."""
    best = []
    for start in range(0, len(paths), 32):
        pixels = pixels_of(paths[start : start + 32], preprocess)
        with torch.autocast("cuda", enabled=matrix.is_cuda):
            features = model.encode_image(pixels.to(matrix.device))
        best.append(_top_1(features, matrix))
    return torch.cat(best).cpu()


class _Files(Dataset[Tensor]):
    def __init__(self, paths: Sequence[Path], preprocess: Any) -> None:
        self.paths, self.preprocess = paths, preprocess

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.preprocess(Image.open(self.paths[index]))


@torch.inference_mode()
def tuned_loop(model: Any, preprocess: Any, paths: Sequence[Path], matrix: Tensor) -> Tensor:
    """The same with DataLoader workers, for a model that is already in half precision."""
    loader = DataLoader(
        _Files(paths, preprocess),
        batch_size=128 if matrix.is_cuda else 8,
        num_workers=min(os.cpu_count() or 1, 16),
        pin_memory=matrix.is_cuda,
    )
    dtype = model.visual.conv1.weight.dtype
    batches = (pixels.to(matrix.device, non_blocking=True).to(dtype) for pixels in loader)
    return torch.cat([_top_1(model.encode_image(pixels), matrix) for pixels in batches]).cpu()


def in_half_precision(model: Any, device: torch.device) -> Any:
    """Convert the model in place to the fastest type that the device has."""
    if device.type == "cuda" or torch.cpu._is_avx512_bf16_supported():
        model.to(torch.float16 if device.type == "cuda" else torch.bfloat16)
    return model


if __name__ == "__main__":
    loop, name, matrix_file, folder = sys.argv[1:]
    weights = torch.load(matrix_file)
    clip, transform = load(name, weights.device)
    files = sorted(Path(folder).iterdir())
    if loop == "tuned":
        print(tuned_loop(in_half_precision(clip, weights.device), transform, files, weights))
    else:
        print(readme_loop(clip, transform, files, weights))
