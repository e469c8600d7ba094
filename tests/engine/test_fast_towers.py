"""The towers' fast routes on a CPU: int8, attention by products, and Winograd's convolution."""

import logging

import open_clip
import pytest
import torch
import torch.nn.functional as nnf
from PIL import Image

import prefer_fast as pf
from prefer_fast.encoders import onednn
from prefer_fast.encoders.attention import attention
from prefer_fast.encoders.precision import tower_dtypes
from prefer_fast.encoders.winograd import Winograd
from tests.engine.conftest import tiny_clip
from tests.engine.test_encoders import PHOTOS, PROMPTS
from tests.ops.support import IS_X86

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not IS_X86, reason="needs an x86 CPU")
HAS_VNNI = torch.cpu._is_vnni_supported()


def test_torch_still_has_the_private_operators():
    """Without them every tower is still right, but slower, so nothing else would fail."""
    assert onednn.serves(CPU, torch.float32)
    assert onednn.serves(CPU, torch.int8) == HAS_VNNI
    assert onednn.serves(CPU, torch.bfloat16) or not torch.cpu._is_avx512_bf16_supported()
    assert all(hasattr(torch.ops.onednn, f"qlinear_{name}") for name in ("prepack", "pointwise"))


class FloatProducts:
    """What `Int8Weights` computes, for a processor without VNNI."""

    def __init__(self, levels, scales):
        self.weight = levels * scales[:, None]

    def __call__(self, x, bias=None, activation="none", dtype=torch.float32):
        return onednn.linear(x.float() - 128, self.weight, bias, activation).to(dtype)


@pytest.fixture
def int8_anywhere(monkeypatch):
    if not HAS_VNNI:
        is_fast = onednn._is_fast
        monkeypatch.setattr(onednn, "_is_fast", lambda kind: kind == torch.int8 or is_fast(kind))
        monkeypatch.setattr(onednn, "Int8Weights", FloatProducts)


def cosines(encoder, model, preprocess, photos=PHOTOS):
    """To open_clip's float32 embeddings: of the prompts, and of the photos."""
    with torch.no_grad():
        text = model.encode_text(open_clip.SimpleTokenizer()(PROMPTS), normalize=True)
        images = model.encode_image(torch.stack([*map(preprocess, photos)]), normalize=True)
    ours = encoder.embed_texts(PROMPTS), encoder.embed_images(photos).embeddings
    return (ours[0] * text).sum(1), (ours[1] * images).sum(1)


@pytest.mark.usefixtures("int8_anywhere")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"quick_gelu": False, "kind": open_clip.CustomTextCLIP},
        {"vision": {"width": 80, "head_width": 20, "mlp_ratio": 1.3}},
    ],
)
def test_int8_is_close_to_open_clip(changes):
    model = tiny_clip(**changes)
    encoder = pf.Encoder(model, device="cpu", precision="int8")
    for found in cosines(encoder, model, open_clip.image_transform(32, is_train=False)):
        assert 0.999 < found.min() < 1 - 1e-6


@pytest.mark.skipif(not HAS_VNNI, reason="needs AVX-512 VNNI")
def test_int8_survives_real_weights_outliers():
    model, preprocess = open_clip.create_model_from_pretrained("ViT-B-16-quickgelu", "openai")
    encoder = pf.Encoder("ViT-B-16", device="cpu", precision="int8")
    photos = [*PHOTOS, Image.new("RGB", (224, 224), "white")]
    for found in cosines(encoder, model.eval(), preprocess, photos):
        assert found.mean() > 0.999
        assert found.min() > 0.997


@pytest.mark.usefixtures("int8_anywhere")
def test_towers_without_an_int8_form_say_so_and_stay_exact(caplog):
    model = tiny_clip(vision={"layers": (1, 1, 1, 1), "width": 8}, text={"pool_type": "last"})
    encoder = pf.Encoder(model, device="cpu", precision="int8")
    with caplog.at_level(logging.WARNING, "prefer_fast"):
        found = cosines(encoder, model, open_clip.image_transform(32, is_train=False))
    assert torch.cat(found).min() > 1 - 1e-6
    assert [message.split()[2] for message in caplog.messages] == ["text", "image"]


@pytest.mark.skipif(not onednn.serves(CPU, torch.bfloat16), reason="needs bfloat16 in oneDNN")
def test_a_resnet_in_bfloat16_stays_close_to_open_clip():
    model, preprocess = open_clip.create_model_from_pretrained("RN50-quickgelu", "openai")
    encoder = pf.Encoder("RN50", device="cpu", precision="bfloat16")
    assert cosines(encoder, model.eval(), preprocess)[1].min() > 0.9995


def test_int8_is_refused_where_it_would_be_slow(set_switch):
    with pytest.raises(pf.PreferError, match="on a GPU, use float16"):
        tower_dtypes("int8", torch.device("cuda"), True)
    set_switch(torch.backends.mkldnn, "enabled", False)
    with pytest.raises(pf.PreferError, match="AVX-512 VNNI"):
        pf.Encoder(tiny_clip(), device="cpu", precision="int8")


@pytest.mark.parametrize("offset", [0.0, 60.0, -60.0])
def test_attention_whose_scores_would_overflow_or_vanish(offset):
    queries, keys, values = torch.randn(3, 2, 4, 9, 16, generator=torch.Generator().manual_seed(0))
    queries[..., 0], keys[..., 0] = offset, 8
    inputs = [part.bfloat16() for part in (queries, keys, values)]
    expected = nnf.scaled_dot_product_attention(*(part.double() for part in inputs))
    torch.testing.assert_close(attention(*inputs).double(), expected, rtol=0, atol=0.03)


@pytest.mark.parametrize("shape", [(1, 56, 56), (4, 14, 14), (6, 13, 18), (2, 7, 7)])
def test_winograd_matches_float64(shape):
    torch.manual_seed(0)
    conv = torch.nn.Conv2d(16, 24, 3, padding=1).requires_grad_(False)
    x = torch.randn(*shape, 16).permute(0, 3, 1, 2)
    winograd = Winograd(onednn.Convolution(conv.weight.clone(), conv.bias.clone(), conv, "relu"))
    found = winograd(x)
    assert ("_product" in vars(winograd)) == (shape[1] > 7)
    torch.testing.assert_close(found.double(), conv.double()(x.double()).relu(), rtol=0, atol=2e-5)
