import html
import json
import re
import string
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import open_clip
import pytest
import torch
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from skimage import data
from tokenizers import Tokenizer

import prefer_fast as pf
from prefer_fast.encoders import onednn
from prefer_fast.encoders.naming import exact_name, source_of
from prefer_fast.encoders.pixels import Preprocessor
from prefer_fast.encoders.prefix_tree import TREE_SIZES, TreeSize, prefix_trees
from prefer_fast.encoders.quick_start import QuickEncoder
from prefer_fast.encoders.text import PaddedTextTower, TreeTextTower
from tests import simulator
from tests.engine.conftest import save_model, tiny_clip

LABELS = ["dog", "dog", "hot dog", "jack-o'-lantern!", "café", "猫", "R&amp;B", "very long " * 50]
TEMPLATES = ["a photo of a {}", "a photo of a {} at night", "a sketch of the {}."]
PROMPTS = [template.format(label) for label in LABELS for template in TEMPLATES]
PHOTOS = [Image.fromarray(data.chelsea()), Image.fromarray(data.coffee()[:, :200])]


def assert_matches(encoder, model, tokenizer, preprocess, tolerance=1e-5):
    with torch.no_grad():
        text = model.encode_text(tokenizer(PROMPTS), normalize=True)
        images = model.encode_image(torch.stack([*map(preprocess, PHOTOS)]), normalize=True)
    close = {"atol": tolerance, "rtol": 0, "check_device": False}
    ours = encoder.embed_templates(LABELS, TEMPLATES).flatten(0, 1)
    torch.testing.assert_close(ours, text, **close)
    torch.testing.assert_close(encoder.embed_images(PHOTOS).embeddings, images, **close)


def siglip_tokens(texts):
    """As SigLIP's authors prepare text, from the bare vocabulary file."""
    tokenizer = Tokenizer.from_file(hf_hub_download("timm/ViT-B-16-SigLIP", "tokenizer.json"))
    tokenizer.enable_truncation(64)
    tokenizer.enable_padding(length=64, pad_id=1)
    words = [
        re.sub(f"[{re.escape(string.punctuation)}]", "", html.unescape(t)).split() for t in texts
    ]
    return torch.tensor([tokenizer.encode(" ".join(some).lower()).ids for some in words])


@pytest.mark.parametrize(
    ("ours", "theirs", "tower"),
    [
        ("ViT-B-16", ("ViT-B-16-quickgelu", "openai"), TreeTextTower),
        ("RN50", ("RN50-quickgelu", "openai"), TreeTextTower),
        ("hf-hub:timm/ViT-B-16-SigLIP", ("hf-hub:timm/ViT-B-16-SigLIP",), PaddedTextTower),
    ],
)
def test_real_weights_give_open_clips_embeddings_and_probabilities(ours, theirs, tower):
    encoder = pf.Encoder(ours, precision="float32")
    model, preprocess = open_clip.create_model_from_pretrained(*theirs)
    assert type(encoder.text) is tower
    tokenizer = siglip_tokens if tower is PaddedTextTower else open_clip.SimpleTokenizer()
    assert_matches(encoder, model.eval(), tokenizer, preprocess)
    assert encoder.text.tokenize_templates(LABELS, TEMPLATES).cut == len(TEMPLATES)

    names = ["cat", "cup of coffee"]
    with torch.no_grad():
        texts = tokenizer([f"a photo of a {name}" for name in names])
        logits, _ = model.get_logits(torch.stack([*map(preprocess, PHOTOS)]), texts)
    expected = logits.softmax(1) if model.logit_bias is None else logits.sigmoid()
    found = pf.Classifier.build(names, encoder, method="zero-shot").predict(PHOTOS)
    assert found.labels == [names, names[::-1]]
    torch.testing.assert_close(found.logits, logits.gather(1, found.indices), atol=0.02, rtol=0)
    expected = expected.gather(1, found.indices)
    torch.testing.assert_close(found.probabilities, expected, atol=0, rtol=0.03)


@pytest.mark.parametrize("name", ["ViT-B-16", "RN50"])
def test_default_precision_keeps_float32s_answers(name, shared_data):
    usual = pf.Encoder(name)
    if usual.image_dtype == torch.float32:
        pytest.skip("the default is float32 here")
    exact = pf.Encoder(name, precision="float32")
    labels = shared_data / "labels/domainnet_345.txt"
    classifier = pf.Classifier.build(labels, exact, method="zero-shot")
    images = shared_data / "images/PACS"
    expected = classifier.predict(images, k=1).indices
    found = pf.Classifier(classifier.contents, usual).predict(images, k=1).indices
    assert (found == expected).float().mean() >= 0.99


@pytest.mark.parametrize(("name", "limit"), [("ViT-B-16", 0.002), ("RN50", 0.03)])
def test_float16_barely_moves_the_embeddings_of_drawings(name, limit, set_switch):
    set_switch(torch.backends.mkldnn, "enabled", False)  # the operations that a GPU runs
    sketch = Image.new("RGB", (224, 224), "white")
    ImageDraw.Draw(sketch).ellipse((70, 80, 150, 140), outline="black", width=2)
    exact, half = (
        pf.Encoder(name, precision=precision).embed_images(sketch).embeddings
        for precision in ("float32", "float16")
    )
    assert 0 < (half - exact).norm(dim=1).max() < limit


def test_a_torch_without_onednns_private_operators_still_works(monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(onednn, "_is_fast", onednn._is_fast.__wrapped__)
    model = tiny_clip(vision={"layers": (1, 1, 1, 1), "width": 8})
    preprocess = open_clip.image_transform(32, is_train=False)
    encoder = pf.Encoder(model, precision="float32")
    assert_matches(encoder, model, open_clip.SimpleTokenizer(), preprocess)


def test_an_unfamiliar_tower_keeps_its_input_layer_in_float32():
    model, seen = tiny_clip(vision={"pool_type": "avg"}), {}
    for name in ("conv1", "transformer.resblocks.0.mlp.c_fc"):
        model.visual.get_submodule(name).register_forward_hook(
            lambda module, inputs, output, name=name: seen.update({name: output.dtype})
        )
    pf.Encoder(model, precision="float16").embed_images(PHOTOS)
    assert list(seen.values()) == [torch.float32, torch.float16]


@pytest.mark.parametrize("by_onednn", [True, False])
@pytest.mark.parametrize(
    ("changes", "tower"),
    [
        ({}, TreeTextTower),
        ({"quick_gelu": False, "kind": open_clip.CustomTextCLIP}, TreeTextTower),
        ({"vision": {"layers": (1, 2, 1, 1), "width": 8, "image_size": 64}}, TreeTextTower),
        ({"text": {"no_causal_mask": True}, "vision": {"pool_type": "avg"}}, PaddedTextTower),
        ({"text": {"pool_type": "last"}, "vision": {"no_ln_pre": True}}, PaddedTextTower),
        ({"text": {"ls_init_value": 0.5}, "vision": {"qk_norm": True}}, PaddedTextTower),
    ],
)
def test_each_kind_of_tower_gives_open_clips_embeddings(changes, tower, by_onednn, set_switch):
    set_switch(torch.backends.mkldnn, "enabled", by_onednn)  # a GPU runs the other operations
    model = tiny_clip(**changes)
    preprocess = open_clip.image_transform(model.visual.image_size, is_train=False)
    for precision, tolerance in (("float32", 1e-5), ("float16", 3e-3), ("bfloat16", 3e-2)):
        encoder = pf.Encoder(model, precision=precision)
        assert type(encoder.text) is tower
        assert_matches(encoder, model, open_clip.SimpleTokenizer(), preprocess, tolerance)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 2), max_size=20), min_size=1, max_size=30),
    st.sampled_from([TreeSize(1, 32, 32), TreeSize(40, 16, 16), *TREE_SIZES.values()]),
)
def test_a_tree_attends_as_each_prompt_would_alone(bodies, size):
    prompts = [torch.tensor([3, *body, 4]) for body in bodies]
    ids = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True)
    states = torch.randn(5, 22, 3, 1, 4, generator=torch.Generator().manual_seed(0))
    found, computed = torch.full((len(prompts), 4), torch.nan), 0
    for rows, tree in prefix_trees(ids, torch.tensor([*map(len, prompts)]), size, torch.float32):
        found[rows] = tree.attend(states[tree.ids, tree.positions])[tree.ends]
        computed += int(tree.ends.max()) + 1
    for prompt, attended in zip(prompts, found, strict=True):
        query, keys, values = states[prompt, torch.arange(len(prompt)), :, 0].double().unbind(1)
        expected = (keys @ query[-1] / 2).softmax(0) @ values
        torch.testing.assert_close(attended, expected.float())
    if size.nodes > 1000:
        prefixes = {tuple(p[: n + 1].tolist()) for p in prompts for n in range(len(p))}
        assert computed == len(prefixes)


@pytest.mark.parametrize(
    ("given", "exact"),
    [
        ("ViT-B-16", "ViT-B-16-quickgelu/openai"),
        ("ViT-B/16", "ViT-B-16-quickgelu/openai"),
        ("RN50/cc12m", "RN50-quickgelu/cc12m"),
        ("ViT-B-16/laion2b_s34b_b88k", "ViT-B-16/laion2b_s34b_b88k"),
        ("ViT-B-16-SigLIP", "ViT-B-16-SigLIP/webli"),
    ],
)
def test_a_name_resolves_to_weights_and_their_activation(given, exact):
    assert exact_name(given) == exact_name(exact) == exact


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("ViT-B-17", "unknown model 'ViT-B-17'.*did you mean"),
        ("", "unknown model"),
        ("ViT-B-16/nothing", "no weights 'nothing'.*openai"),
        (torch.nn.Linear(2, 2), "not an image-text CLIP model"),
        (7, "must be a name"),
    ],
)
def test_an_unknown_model_is_refused(model, cause):
    with pytest.raises(pf.PreferError, match=cause):
        pf.Encoder(model)


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned.pt").touch()
    return tmp_path / "tuned.pt"


@pytest.mark.parametrize(
    ("given", "architecture", "mean", "resize_mode"),
    [
        ("RN50/tuned.pt", "RN50-quickgelu", 0.48145466, "shortest"),
        ("ViT-B-16-SigLIP/tuned.pt", "ViT-B-16-SigLIP", 0.5, "squash"),
        ("ViT-B-16-quickgelu/tuned.pt", "ViT-B-16-quickgelu", 0.48145466, "shortest"),
        ("ViT-B-16/openai:tuned.pt", "ViT-B-16-quickgelu", 0.48145466, "shortest"),
        ("ViT-L-14/laion2b_s32b_b82k:tuned.pt", "ViT-L-14", 0.5, "shortest"),
    ],
)
def test_a_checkpoint_gets_its_published_settings(
    checkpoint, given, architecture, mean, resize_mode
):
    name = exact_name(given)
    found, file, preprocessing = source_of(name)
    assert (exact_name(name), found, file) == (name, architecture, str(checkpoint))
    assert (preprocessing["mean"][0], preprocessing["resize_mode"]) == (mean, resize_mode)


def test_a_checkpoint_whose_settings_are_open_needs_a_tag_or_its_config(checkpoint):
    with pytest.raises(pf.PreferError, match=r"ViT-B-16/TAG:FILE .*openai"):
        exact_name("ViT-B-16/tuned.pt")
    config = {"model_cfg": {"quick_gelu": True}, "preprocess_cfg": {"std": [1, 2, 3]}}
    checkpoint.with_name("open_clip_config.json").write_text(json.dumps(config))
    architecture, _, preprocessing = source_of(exact_name("ViT-B-16/tuned.pt"))
    assert (architecture, preprocessing["std"]) == ("ViT-B-16-quickgelu", [1, 2, 3])


def test_a_linked_checkpoint_is_the_model_that_its_name_gives(tmp_path):
    cached = open_clip.download_pretrained(open_clip.get_pretrained_cfg("RN50", "openai"))
    (link := tmp_path / "weights.safetensors").symlink_to(Path(cached).resolve())
    by_file, by_name = (pf.Encoder(name).full_identity for name in (f"RN50/{link}", "RN50"))
    assert (by_file.image, by_file.text) == (by_name.image, by_name.text)


def test_a_trailing_slash_means_a_folder(checkpoint):
    with pytest.raises(pf.PreferError, match="no folder of that name"):
        exact_name("ViT-B-32/")
    Path("ViT-B-32").mkdir()
    assert exact_name("ViT-B-32/") == f"local-dir:{checkpoint.parent.resolve()}/ViT-B-32"
    assert exact_name("ViT-B-32") == "ViT-B-32-quickgelu/openai"


def test_a_folder_without_weights_never_gives_a_random_model(tmp_path):
    (save_model(tmp_path, 0) / "open_clip_model.safetensors").unlink()
    with pytest.raises(pf.PreferError, match="cannot load model"):
        pf.Encoder(tmp_path)


def test_the_callers_model_is_left_as_it_was():
    model = tiny_clip(vision={"layers": (1, 1, 1, 1), "width": 8}).requires_grad_()
    expected = pf.Encoder(model).embed_images(PHOTOS).embeddings
    found = pf.Encoder(model.train()).embed_images(PHOTOS).embeddings
    assert torch.equal(found, expected)
    assert model.training
    assert model.logit_scale.requires_grad


def test_the_callers_autocast_does_not_reach_the_towers():
    encoder = pf.Encoder(tiny_clip(), precision="float32")
    expected = encoder.embed_texts(PROMPTS), encoder.embed_images(PHOTOS).embeddings
    with torch.autocast(encoder.device.type):
        found = encoder.embed_texts(PROMPTS), encoder.embed_images(PHOTOS).embeddings
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("vision", [{"layers": (1, 1, 1, 1), "width": 32}, {"pool_type": "avg"}])
def test_float32_stays_float32_whatever_the_program_allows(vision, set_switch):
    model, backends = tiny_clip(vision=vision), torch.backends
    encoder = pf.Encoder(model, precision="float32")
    expected = encoder.embed_texts(PROMPTS), encoder.embed_images(PHOTOS).embeddings
    lowered = {backends.cuda.matmul: "tf32", backends.mkldnn.matmul: "bf16"}
    lowered |= {backends.cudnn.conv: "tf32", backends.mkldnn.conv: "bf16"}
    if simulator.PRETEND:  # whose products are the host's
        lowered = {owner: name for owner, name in lowered.items() if name == "tf32"}
    for owner, precision in lowered.items():
        set_switch(owner, "fp32_precision", precision)
    found = encoder.embed_texts(PROMPTS), encoder.embed_images(PHOTOS).embeddings
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert {owner: owner.fp32_precision for owner in lowered} == lowered


def test_a_lone_text_or_image_is_one(encoder, pictures):
    assert torch.equal(encoder.embed_texts("a cat"), encoder.embed_texts(["a cat"]))
    assert encoder.embed_templates("cat", "a {}").shape == (1, 1, 48)
    assert encoder.embed_images(str(pictures / "000.png")).errors == [None]


def test_float32_decodes_a_large_jpeg_whole(tmp_path):
    model, path = tiny_clip(), tmp_path / "large.jpg"
    PHOTOS[0].save(path)
    pixels = open_clip.image_transform(32, is_train=False)(Image.open(path))
    found = pf.Encoder(model, precision="float32").embed_images([path]).embeddings.cpu()
    torch.testing.assert_close(found, model.encode_image(pixels[None], True), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["ViT-B-16", "RN50"])
def test_a_saved_model_starts_without_open_clip_and_gives_the_same_bits(tmp_path, pictures, name):
    built = pf.Classifier.build(["cat", "dog"], name, method="zero-shot", device="cpu")
    built.save(tmp_path / "c")
    loaded = pf.Classifier.load(tmp_path / "c", device="cpu")
    assert type(loaded.encoder) is QuickEncoder
    assert torch.equal(loaded.predict(PHOTOS).logits, built.predict(PHOTOS).logits)
    assert "_model" not in vars(loaded.encoder)
    assert torch.equal(loaded.add(["cup"]).matrix(), built.add(["cup"]).matrix())
    other = replace(built.model, image=replace(built.model.image, weights=["0", "0"]))
    assert QuickEncoder.find(other, built.device, "auto") is None
    script = "import sys, prefer_fast as pf; pf.Classifier.load(sys.argv[1]).predict(sys.argv[2])"
    script += "; assert not {'open_clip', 'torchvision'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "c", pictures / "000.png"], check=True)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    size=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    mode=st.sampled_from(["shortest", "squash", "longest"]),
    interpolation=st.sampled_from(["bicubic", "bilinear"]),
)
def test_pixels_are_open_clips(size, mode, interpolation):
    config = {"size": (32, 32), "mean": (0.5,) * 3, "std": (0.2,) * 3}
    config |= {"resize_mode": mode, "interpolation": interpolation}
    picture = PHOTOS[0].resize((size[0] + 3, size[1] + 3))
    ours = Preprocessor(config, None, torch.device("cpu"), exact=True)
    theirs = open_clip.transform.image_transform_v2(
        open_clip.transform.PreprocessCfg(**config), False
    )
    torch.testing.assert_close(ours.batch([ours.crop(picture)])[0], theirs(picture))
