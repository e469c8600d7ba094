import subprocess
import sys

SCRIPT = """
import sys
import prefer_fast as pf, prefer_fast.cli
assert not {"torch", "numpy", "PIL"} & set(sys.modules), "--help would be slow"

import torch
def settings():
    cuda, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    return (
        torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
        torch.get_float32_matmul_precision(), cuda.allow_fp16_reduced_precision_reduction,
        cudnn.benchmark, torch.get_rng_state().tolist(),
    )
before = settings()
sys.modules["triton"] = None
embeddings = torch.arange(24.0).view(2, 3, 4).sin()
weights = pf.select_channels(embeddings[:, 0], embeddings, "ensemble").weights
assert pf.masked_topk(weights, weights, k=1).indices.tolist() == [[0], [1]]
assert not {"PIL", "rich.progress", "safetensors"} & set(sys.modules)
try:
    pf.masked_topk(weights, weights, backend="triton")
except pf.PreferError as error:
    print(error)
for name in pf.__all__:
    getattr(pf, name)
assert not {"open_clip", "openai", "kneed"} & set(sys.modules)
assert settings() == before
"""


def test_importing_is_light_changes_no_setting_and_needs_no_triton():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Triton" in result.stdout
