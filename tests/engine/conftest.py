import json
import sys
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import prefer_fast as pf
from prefer_fast.cli import main

TINY = {
    "embed_dim": 48,
    "quick_gelu": True,
    "init_logit_scale": 3.0,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8, "head_width": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
}
ANIMALS = ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]


def many_labels(count):
    return [f"{ANIMALS[n % 7]} {ANIMALS[n // 7 % 7]} {n}" for n in range(count)]


def tiny_clip(seed=0, kind=open_clip.CLIP, vision=None, text=None, **changes):
    """A random model, with biases and norms moved off their tidy initial values."""
    torch.manual_seed(seed)
    config = TINY | changes
    config["vision_cfg"] = TINY["vision_cfg"] | (vision or {})
    config["text_cfg"] = TINY["text_cfg"] | (text or {})
    model = kind(**config).eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.1 * torch.randn_like(tensor)
    return model


def save_model(folder, seed):
    folder.mkdir(exist_ok=True)
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY}))
    save_file(tiny_clip(seed).state_dict(), folder / "open_clip_model.safetensors")
    return folder


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), seed=0)


@pytest.fixture(scope="session")
def encoder(model_folder):
    return pf.Encoder(model_folder, device="cpu", precision="float32")


@pytest.fixture(scope="session")
def classifier(encoder):
    return pf.Classifier.build(ANIMALS, encoder)


@pytest.fixture
def saved(classifier, tmp_path):
    classifier.save(tmp_path / "animals.safetensors")
    return tmp_path / "animals.safetensors"


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """A folder of 100 different pictures, of which 040.png is cut short."""
    folder, random = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for n in range(100):
        pixels = random.integers(0, 256, (4, 5, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((50, 40)).save(folder / f"{n:03}.png")
    (folder / "040.png").write_bytes((folder / "040.png").read_bytes()[:200])
    return folder


@pytest.fixture
def run(monkeypatch, capsys):
    """The command line, in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["prefer-fast", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err)

    return run
