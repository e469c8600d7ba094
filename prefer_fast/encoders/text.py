"""The text tower: through a prefix tree where that is exact, through open_clip where it is not."""

from collections.abc import Sequence
from typing import Any

import open_clip
import torch
import torch.nn.functional as nnf
from torch import Tensor

from prefer_fast.encoders.cores import share_if_even
from prefer_fast.encoders.precision import attention_dtype, autocast_to, own_precision, without_int8
from prefer_fast.encoders.prefix_tree import TREE_SIZES, PrefixTree, prefix_trees
from prefer_fast.encoders.tokens import PromptTokenizer, Tokens, as_plain_text
from prefer_fast.encoders.transformer import PooledTransformer
from prefer_fast.prompts.templates import fill_templates


class TreeTextTower:
    """For causal towers that pool at the end token."""

    def __init__(
        self, model: Any, tokenizer: Any, device: torch.device, dtype: torch.dtype
    ) -> None:
        tower = getattr(model, "text", model)
        self.device, self.attention_dtype = device, attention_dtype(dtype)
        self.residual_dtype = torch.float32 if dtype == torch.int8 else dtype
        self.channels = tower.text_projection.shape[1]
        self.token_embedding = tower.token_embedding.weight.to(device)
        self.position_embedding = tower.positional_embedding.to(device)
        self.transformer = PooledTransformer(
            tower.transformer,
            tower.ln_final,
            tower.text_projection,
            device,
            dtype,
            self.residual_dtype,
        )
        prompts = PromptTokenizer(tokenizer)
        self.tokenize_texts, self.tokenize_templates = prompts.texts, prompts.templates

    @staticmethod
    def fits(model: Any, tokenizer: Any) -> bool:
        if type(model) is open_clip.CLIP:
            tower, pooling = model, model.text_pool_type
        elif type(model) is open_clip.CustomTextCLIP and (
            type(model.text) is open_clip.transformer.TextTransformer and model.text.cls_emb is None
        ):
            tower, pooling = model.text, model.text.pool_type
        else:
            return False
        return (
            pooling == "argmax"
            and tower.attn_mask is not None
            and PromptTokenizer.fits(tokenizer)
            and PooledTransformer.fits(tower.transformer, tower.text_projection)
        )

    def __call__(self, tokens: Tokens) -> Tensor:
        """Unit embeddings, float32 [N, F]."""
        ids, lengths = tokens.ids.to(self.device), tokens.lengths.to(self.device)
        embeddings = torch.empty(len(ids), self.channels, dtype=torch.float32, device=self.device)
        # Making a tree waits for the device. With all of them made first, the rest is only queued.
        trees = list(prefix_trees(ids, lengths, TREE_SIZES[self.device.type], self.attention_dtype))

        def embed(part: tuple[Tensor, PrefixTree]) -> None:
            rows, tree = part
            x = self.token_embedding[tree.ids] + self.position_embedding[tree.positions]
            features = self.transformer(x.to(self.residual_dtype), tree.attend, tree.ends)
            embeddings[rows] = nnf.normalize(features.float(), dim=1)

        with own_precision(self.device):
            share_if_even(embed, trees, self.device)
        return embeddings


class PaddedTextTower:
    """Any other tower, such as SigLIP's, whose result depends on its padding."""

    def __init__(
        self, model: Any, tokenizer: Any, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.model, self.tokenizer = model.to(device), tokenizer
        self.device, self.dtype = device, without_int8(dtype, "text")
        self.batch = 1024 if device.type == "cuda" else 32

    def tokenize_texts(self, texts: Sequence[str]) -> Tokens:
        ids = self.tokenizer([as_plain_text(text) for text in texts])
        # Padding repeats one id, so a row that ends in two different ones was filled to the brim.
        full = (ids[:, -1] != ids[:, -2]) & (ids[:, -2] != self.tokenizer.eot_token_id)
        return Tokens(ids, torch.full((len(ids),), ids.shape[1]), int(full.sum()))

    def tokenize_templates(self, names: Sequence[str], templates: Sequence[str]) -> Tokens:
        return self.tokenize_texts(fill_templates(names, templates))

    def __call__(self, tokens: Tokens) -> Tensor:
        """Unit embeddings, float32 [N, F]."""
        with own_precision(self.device), autocast_to(self.dtype, self.device):
            batches = tokens.ids.to(self.device).split(self.batch)
            features = torch.cat([self.model.encode_text(batch) for batch in batches])
        return nnf.normalize(features.float(), dim=1)


TextTower = TreeTextTower | PaddedTextTower


def text_tower(model: Any, tokenizer: Any, device: torch.device, dtype: torch.dtype) -> TextTower:
    kind = TreeTextTower if TreeTextTower.fits(model, tokenizer) else PaddedTextTower
    return kind(model, tokenizer, device, dtype)
