import os

import pytest
import torch
from safetensors.torch import load_file, save_file

import prefer_fast as pf
from prefer_fast.evaluation.cache import embed_cached
from prefer_fast.images import find_images
from tests.engine.conftest import save_model
from tests.evaluation.conftest import draw


@pytest.fixture
def encoded(folders, tmp_path, monkeypatch):
    """Embeds through the cache, checks the result, and says how many images were encoded."""

    def encoded(model, precision="float32"):
        encoder = pf.Encoder(model, device="cpu", precision=precision)
        paths = list(map(str, find_images(folders)))
        fresh = embed_cached(paths, encoder, None, False).embeddings
        seen, embed_groups = [], encoder.embed_groups

        def counting(groups):
            groups = list(groups)
            seen.extend(map(len, groups))
            return embed_groups(groups)

        monkeypatch.setattr(encoder, "embed_groups", counting)
        assert torch.equal(
            embed_cached(paths, encoder, tmp_path / "cache", False).embeddings, fresh
        )
        return sum(seen)

    return encoded


def test_only_folders_that_changed_are_encoded_again(encoded, model_folder, folders):
    assert [encoded(model_folder), encoded(model_folder)] == [12, 0]
    draw(folders / "ink" / "dog" / "new.png", 99)
    assert encoded(model_folder) == 3
    (folders / "ink" / "giraffe" / "0.png").unlink()
    assert encoded(model_folder) == 1


def test_a_replaced_file_with_the_same_size_and_date(encoded, model_folder, folders):
    path = folders / "oil" / "dog" / "same.bmp"
    draw(path, 1)
    encoded(model_folder)
    before = path.stat()
    draw(path, 2)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert encoded(model_folder) == 3


def test_another_precision_or_one_changed_layer(encoded, tmp_path):
    model = save_model(tmp_path / "model", seed=0)
    assert [encoded(model), encoded(model, "bfloat16")] == [12, 12]
    file = model / "open_clip_model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights["visual.transformer.resblocks.0.mlp.c_fc.bias"] += 1
    save_file(weights, file)
    assert encoded(model) == 12


def test_a_damaged_entry_is_encoded_again(encoded, model_folder, tmp_path):
    encoded(model_folder)
    entry = next((tmp_path / "cache").rglob("*.step"))
    entry.write_bytes(entry.read_bytes()[:-4] + b"oops")
    assert [encoded(model_folder), encoded(model_folder)] == [2, 0]
