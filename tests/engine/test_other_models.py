"""transformers' models, a caller's own encoder, and embeddings with no model at all."""

import shutil

import numpy as np
import open_clip
import pytest
import torch
import transformers
from PIL import Image
from skimage import data
from torch.nn.functional import cosine_similarity, normalize

import prefer_fast as pf
from prefer_fast.encoders.text import TreeTextTower
from prefer_fast.encoders.vision import ClassTokenViT
from prefer_fast.prompts.templates import CLASS_TEMPLATE, as_templates
from tests.engine.conftest import ANIMALS

PHOTOS = [Image.fromarray(data.chelsea()), Image.fromarray(data.coffee()[:, :451])]
TEXTS = ["a photo of a cat", "A sketch of 2 cups of Coffee!"]
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def clip_tokenizer():
    """OpenAI's vocabulary in transformers' class."""
    bpe = open_clip.SimpleTokenizer()
    names = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}
    vocabulary = {names.get(token, token): id_ for token, id_ in bpe.encoder.items()}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=list(bpe.bpe_ranks))


def in_transformers_format(clip):
    """The opposite of the product's conversion, by copying modules and not by renaming keys."""
    model = transformers.CLIPModel(transformers.CLIPConfig(vision_config={"patch_size": 16}))
    text, vision, visual = model.text_model, model.vision_model, clip.visual
    pairs = [
        (text.embeddings.token_embedding, clip.token_embedding),
        (text.final_layer_norm, clip.ln_final),
        (vision.embeddings.patch_embedding, visual.conv1),
        (vision.pre_layrnorm, visual.ln_pre),
        (vision.post_layernorm, visual.ln_post),
    ]
    for tower, transformer in ((text, clip.transformer), (vision, visual.transformer)):
        for layer, block in zip(tower.encoder.layers, transformer.resblocks, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            pairs += [(layer.layer_norm1, block.ln_1), (layer.layer_norm2, block.ln_2)]
            pairs += [(mlp.fc1, block.mlp.c_fc), (mlp.fc2, block.mlp.c_proj)]
            pairs.append((attention.out_proj, block.attn.out_proj))
            for at, linear in enumerate((attention.q_proj, attention.k_proj, attention.v_proj)):
                linear.weight.data = block.attn.in_proj_weight.chunk(3)[at].clone()
                linear.bias.data = block.attn.in_proj_bias.chunk(3)[at].clone()
    for theirs, ours in pairs:
        theirs.load_state_dict(ours.state_dict())
    text.embeddings.position_embedding.weight.data = clip.positional_embedding
    vision.embeddings.position_embedding.weight.data = visual.positional_embedding
    vision.embeddings.class_embedding.data = visual.class_embedding
    model.text_projection.weight.data = clip.text_projection.T.contiguous()
    model.visual_projection.weight.data = visual.proj.T.contiguous()
    model.logit_scale.data = clip.logit_scale
    return model.eval()


def assert_matches_transformers(encoder, model, processor):
    length = model.config.text_config.max_position_embeddings
    inputs = processor(
        text=TEXTS, images=PHOTOS, padding="max_length", max_length=length, return_tensors="pt"
    )
    with torch.no_grad():
        theirs = model(pixel_values=inputs["pixel_values"], input_ids=inputs["input_ids"])
    images, texts = encoder.embed_images(PHOTOS).embeddings.cpu(), encoder.embed_texts(TEXTS).cpu()
    torch.testing.assert_close(texts, theirs.text_embeds, atol=1e-5, rtol=0)
    assert cosine_similarity(images, theirs.image_embeds).min() > 0.9999
    classifier = pf.Classifier.build(TEXTS, encoder, verbatim=True, weights="float32")
    prediction = classifier.predict(PHOTOS)
    logits = theirs.logits_per_image.gather(1, prediction.indices)
    torch.testing.assert_close(prediction.logits, logits, atol=0.05, rtol=0)


@pytest.fixture(scope="module")
def tokenizer():
    return clip_tokenizer()


def test_openais_weights_in_transformers_format(tokenizer, tmp_path):
    original = pf.Encoder("ViT-B-16", device="cpu")
    model = in_transformers_format(original._model)
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer)
    encoder = pf.Encoder(model, processor=processor, precision="float32")
    assert_matches_transformers(encoder, model, processor)
    assert (type(encoder.text), type(encoder._vision[1].args[0])) == (TreeTextTower, ClassTokenViT)
    assert encoder.full_identity.difference(original.full_identity) is None


@pytest.mark.parametrize(
    ("kind", "activation", "settings"),
    [
        ("CLIP", "gelu", {"size": {"shortest_edge": 41}, "crop_size": 32, "image_std": [0.1] * 3}),
        ("CLIP", "relu", {"size": {"shortest_edge": 32}, "crop_size": 32, "do_normalize": False}),
        ("Siglip", "gelu_pytorch_tanh", {"size": {"height": 32, "width": 32}, "resample": 2}),
    ],
)
def test_a_saved_folder_brings_its_own_settings(
    run, tokenizer, pictures, tmp_path, kind, activation, settings
):
    torch.manual_seed(0)
    tower = SMALL | {"hidden_act": activation}
    vision = tower | {"image_size": 32, "patch_size": 8}
    config = getattr(transformers, f"{kind}Config")(
        text_config=tower | {"vocab_size": 49408}, vision_config=vision
    )
    model = getattr(transformers, f"{kind}Model")(config).eval()
    images = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor = getattr(transformers, f"{kind}Processor")(images, tokenizer)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    loaded = type(model).from_pretrained(tmp_path / "model")
    for source in (tmp_path / "model", loaded):
        assert_matches_transformers(pf.Encoder(source, precision="float32"), model, processor)

    pf.Classifier.build(ANIMALS, tmp_path / "model").save(tmp_path / "c")
    classify = "classify", pictures / "000.png", "--classifier", tmp_path / "c"
    assert run(*classify).status == 0
    images.resample = 0
    processor.save_pretrained(tmp_path / "model")
    assert "preprocessing" in run(*classify).err


def test_folders_that_lack_something(tmp_path, caplog):
    config = transformers.SiglipConfig(text_config=SMALL, vision_config=SMALL)
    model = transformers.SiglipModel(config)
    model.save_pretrained(tmp_path / "bare")
    with pytest.raises(pf.PreferError, match="tokenizer"):
        pf.Classifier.build(ANIMALS, tmp_path / "bare")
    assert "no image processor" in caplog.text
    model.vision_model.save_pretrained(tmp_path / "half")
    with pytest.raises(pf.PreferError, match="only whole clip and siglip"):
        pf.Encoder(tmp_path / "half")
    shutil.copy(tmp_path / "bare/config.json", tmp_path / "half")
    with pytest.raises(pf.PreferError, match="its weights lack"):
        pf.Encoder(tmp_path / "half")


class Colours:
    scale = 20.0

    def __init__(self, order=(0, 1, 2)):
        self.order = list(order)

    def embed_texts(self, texts):
        return np.array(
            [[float(c in text) + 0.01 for c in ("RED", "GREEN", "BLUE")] for text in texts]
        )

    def embed_images(self, images):
        return np.stack([np.asarray(image).mean((0, 1))[self.order] for image in images])


def test_an_encoder_of_the_callers_own(tmp_path):
    pf.Classifier.build(["RED", "GREEN"], Colours()).add(["BLUE"]).save(tmp_path / "c")
    pictures = [Image.new("RGB", (9, 5), "blue"), b"not a picture", Image.new("RGB", (3, 3), "red")]
    prediction = pf.Classifier.load(tmp_path / "c", model=Colours()).predict(pictures, 1)
    assert prediction.labels == [["BLUE"], [], ["RED"]]
    assert prediction.logits[0, 0] == pytest.approx(20, abs=0.1)
    with pytest.raises(pf.PreferError, match="does not have the outputs"):
        pf.Classifier.load(tmp_path / "c", model=Colours((2, 1, 0))).predict(pictures)
    with pytest.raises(pf.PreferError, match=r"embed_texts must have shape \[1, 2\]"):
        pf.Classifier.build(["RED", "GREEN"], Colours((0, 1)))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "ensemble"},
        {"method": "paper", "keep": 0.5},
        {"method": "zero-shot", "weights": "int8"},
    ],
)
def test_own_embeddings_give_what_a_build_gives(run, encoder, pictures, tmp_path, options):
    embedded = encoder.embed_templates(ANIMALS, [CLASS_TEMPLATE, *as_templates(None)]).cpu().numpy()
    np.save(tmp_path / "plain.npy", 3 * embedded[:, 0].astype(np.float64))
    np.save(tmp_path / "domains.npy", embedded[:, 1:])
    arrays = [np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in ("plain", "domains")]
    own = pf.Classifier.from_embeddings(ANIMALS, *arrays, scale=encoder.identity.scale, **options)
    built = pf.Classifier.build(ANIMALS, encoder, **options)
    torch.testing.assert_close(own.matrix().cpu(), built.matrix().cpu(), atol=2e-3, rtol=0)

    (tmp_path / "labels.txt").write_text("\n".join(ANIMALS))
    files = [
        f"--class-embeddings={tmp_path}/plain.npy",
        f"--domain-embeddings={tmp_path}/domains.npy",
    ]
    flags = [f"--{name}={value}" for name, value in options.items()]
    assert run("build", tmp_path / "labels.txt", "-o", tmp_path / "c", *files, *flags).status == 0
    loaded = pf.Classifier.load(tmp_path / "c")
    assert torch.equal(loaded.matrix(), own.matrix())
    with pytest.raises(pf.PreferError, match="made from embeddings"):
        loaded.predict(pictures)
    with_model = pf.Classifier.load(tmp_path / "c", model=encoder)
    assert (
        with_model.predict(pictures / "000.png", 1).labels
        == built.predict(pictures / "000.png", 1).labels
    )


def test_class_embeddings_alone_are_kept_whole():
    embeddings = torch.randn(9000, 16, generator=torch.Generator().manual_seed(0))
    classifier = pf.Classifier.from_embeddings(
        [f"c{n}" for n in range(9000)], embeddings, weights="float32"
    )
    torch.testing.assert_close(classifier.matrix().cpu().T, normalize(embeddings))
    assert classifier.predict_embeddings(embeddings[8999], 1).labels == [["c8999"]]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ([torch.ones(8, 2)], "2 labels, but .* \\[8, 2\\]"),
        ([torch.ones(2, 8), torch.ones(3, 2, 8)], r"must have shape \[2, D, 8\]"),
        ([torch.ones(2, 8), torch.ones(2, 8)], r"must have shape \[C, D, F\]"),
        ([torch.ones(2, 8).long()], "must be float32"),
        (["plain.npy"], "a tensor or a NumPy array"),
        ([torch.tensor([[1.0], [0.0]])], "'dog' is zero or not finite"),
    ],
)
def test_embeddings_that_do_not_fit(arrays, message):
    with pytest.raises(pf.PreferError, match=message):
        pf.Classifier.from_embeddings(["cat", "dog"], *arrays)
