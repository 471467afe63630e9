"""A small GPT over bytes, with dropout and tied embeddings."""

from __future__ import annotations

import torch
from torch import nn
from torch.nn import functional


class Gpt(nn.Module):
    def __init__(self, *, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        nn.init.normal_(self.embedding.weight, std=0.05)
        self.positions = nn.Parameter(torch.randn(context, width) * 0.02)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, dropout=0.1, batch_first=True, norm_first=True
            )
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, windows: torch.Tensor) -> tuple[torch.Tensor, int]:
        """Return the summed loss of predicting each next byte, and the number of predictions."""
        inputs, targets = windows[:, :-1].long(), windows[:, 1:].long().flatten()
        mask = nn.Transformer.generate_square_subsequent_mask(inputs.shape[1], inputs.device)
        x = self.embedding(inputs) + self.positions
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        logits = functional.linear(self.norm(x), self.embedding.weight).flatten(0, 1)
        return functional.cross_entropy(logits, targets, reduction="sum"), len(targets)
