"""A GPU host on which Triton cannot compile, such as a slim container."""

import json
import os

import pytest

import prefer_fast as pf
from prefer_fast.ops import backends
from tests.engine.conftest import ANIMALS
from tests.ops.support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA, real or pretended")


def forget_the_host():
    for answer in (backends._resolved, backends._kernels):
        answer.cache_clear()


@pytest.fixture(params=["C compiler", "cache", "C headers"])
def missing(request, monkeypatch, tmp_path):
    """Names what the host lacks. Any launch fails, as it would there."""
    if request.param == "C compiler":
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    elif request.param == "cache":
        monkeypatch.setenv("TRITON_CACHE_DIR", f"{os.devnull}/cache")
    else:
        monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    monkeypatch.delattr("prefer_kernels.gpu.launch.Launch.__call__")
    forget_the_host()
    yield request.param
    forget_the_host()


@pytest.fixture
def classify(model_folder, pictures, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("\n".join(ANIMALS))
    return "classify", pictures / "000.png", "--labels", labels, "--model", model_folder


def test_auto_says_why_once_and_uses_pytorch(run, classify, model_folder, missing, caplog):
    result = run(*classify, "--format=jsonl")
    expected = pf.Classifier.build(ANIMALS, model_folder, backend="torch").predict(classify[1])
    assert (result.status, [json.loads(result.out)["labels"]]) == (0, expected.labels)
    (warning,) = caplog.messages
    assert missing in warning


def test_triton_is_refused_in_one_line(run, classify, missing):
    result = run(*classify, "--backend=triton")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert missing in result.err
