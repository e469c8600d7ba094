import json

import numpy as np
import pytest
from PIL import Image

from tests.engine.conftest import ANIMALS, encoder, model_folder, run

__all__ = ["encoder", "model_folder", "run"]


@pytest.fixture(autouse=True)
def private_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def draw(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((32, 32)).save(path)


@pytest.fixture
def folders(tmp_path):
    """Two domains of three classes, with two pictures each."""
    paths = [f"{d}/{c}/{n}.png" for d in ("ink", "oil") for c in ANIMALS[:3] for n in range(2)]
    for seed, path in enumerate(paths):
        draw(tmp_path / "zoo" / path, seed)
    return tmp_path / "zoo"


@pytest.fixture
def arrays(encoder, model_folder):
    """What an embeddings file holds: noisy pictures of seven classes, in unequal domains."""
    texts = encoder.embed_templates(ANIMALS, ["a photo of a {}", "art of a {}"]).mean(1).numpy()
    random = np.random.default_rng(0)
    labels = random.integers(0, len(ANIMALS), 300)
    return {
        "embeddings": (texts - texts.mean(0))[labels] + random.normal(0, 0.1, (300, 48)),
        "labels": labels,
        "domains": np.array(["ink"] * 50 + ["oil"] * 250),
        "class_names": np.array(ANIMALS),
        "model": str(model_folder),
    }


@pytest.fixture
def stored(arrays, tmp_path):
    np.savez(tmp_path / "zoo.npz", **arrays)
    return tmp_path / "zoo.npz"


@pytest.fixture
def results(run):
    """The records of a successful `evaluate` that have the given fields."""

    def results(*arguments, **fields):
        result = run("evaluate", *arguments, "--format", "json")
        assert result.status == 0, result.err
        records = json.loads(result.out)["results"]
        return [record for record in records if fields.items() <= record.items()]

    return results
