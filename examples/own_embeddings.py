"""Use the tensor API alone, with embeddings from any model. Here they are made up."""

import torch
from torch.nn.functional import normalize

import prefer_fast as pf

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
classes = normalize(torch.randn(1000, 512, device=device), dim=-1)
domains = normalize(classes[:, None] + 0.05 * torch.randn(1000, 30, 512, device=device), dim=-1)
images = normalize(classes[[3, 141, 592]] + 0.1 * torch.randn(3, 512, device=device), dim=-1)

selection = pf.select_channels(classes, domains, keep=0.1)
weights = pf.pack_weights(selection.weights, dtype=torch.float16)
top = pf.masked_topk(images, weights, k=5, scale=100.0)
print(weights.layout, "weights; best classes:", top.indices[:, 0].tolist())
