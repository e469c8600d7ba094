"""torch's global precision switches are held only while needed, and left as they were."""

from functools import partial

import pytest
import torch

from prefer_fast.ops import masked_logits
from prefer_fast.ops.accumulation import exact_convolutions, exact_products
from tests.ops.support import assert_close, exact_logits, unit

CUDA, CUBLAS = torch.device("cuda"), torch.backends.cuda.matmul


@pytest.mark.parametrize(
    ("context", "owner", "name", "loose", "exact"),
    [
        (
            partial(exact_convolutions, CUDA),
            torch.backends.cudnn.conv,
            "fp32_precision",
            "tf32",
            "ieee",
        ),
        (partial(exact_products, CUDA), CUBLAS, "fp32_precision", "tf32", "ieee"),
        *(
            (partial(exact_products, CUDA, dtype), CUBLAS, name, True, False)
            for dtype, name in [
                (torch.float16, "allow_fp16_reduced_precision_reduction"),
                (torch.float16, "allow_fp16_accumulation"),
                (torch.bfloat16, "allow_bf16_reduced_precision_reduction"),
            ]
        ),
    ],
)
def test_a_switch_goes_back_when_its_last_user_leaves_even_by_an_error(
    set_switch, context, owner, name, loose, exact
):
    def fail_inside():
        with context():
            with context():
                pass
            raise LookupError(getattr(owner, name))

    set_switch(owner, name, loose)
    with pytest.raises(LookupError, match=str(exact)):
        fail_inside()
    assert getattr(owner, name) == loose


def test_an_inherited_precision_goes_on_being_inherited(set_switch):
    set_switch(CUBLAS, "fp32_precision", "none")
    with torch.backends.flags(fp32_precision="tf32"), exact_products(CUDA):
        assert CUBLAS.fp32_precision == "ieee"
    assert CUBLAS.fp32_precision == "none"


def test_pytorchs_logits_ignore_a_lowered_precision(set_switch):
    set_switch(CUBLAS, "fp32_precision", "tf32")
    set_switch(torch.backends.mkldnn.matmul, "fp32_precision", "bf16")
    for classes in (40, 4000):
        images, weights = unit(32, 512), unit(classes, 512, seed=1)
        logits = masked_logits(images, weights, backend="torch")
        assert_close(logits, exact_logits(images, weights), 2e-6)
