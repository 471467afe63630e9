"""The three models, each as its constructor, its loss, one micro-batch and its optimizer."""

import functools
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from samerun._demo.gpt import Gpt


class Model(NamedTuple):
    make_model: object
    loss_fn: object
    batch: torch.Tensor
    make_optimizer: object = torch.optim.AdamW


class Residual(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *(nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()),
            *(nn.Conv2d(after, after, 3, 1, 1), nn.BatchNorm2d(after), nn.Dropout(0.1)),
        )
        self.skip = nn.Conv2d(before, after, 1, stride)

    def forward(self, x):
        return functional.relu(self.body(x) + self.skip(x))


def gpt(width=384, layers=4, rows=4, context=128):
    batch = torch.randint(256, (rows, context + 1))
    return Model(
        lambda: Gpt(width=width, layers=layers, context=context), nn.Module.__call__, batch
    )


def convnet(width=48, rows=16):
    def make_model():
        widths = [width, width, 2 * width, 4 * width, 8 * width]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
        return nn.Sequential(
            nn.Conv2d(3, width, 3, 1, 1), *map(Residual, widths, widths[1:]), *head
        )

    def loss_fn(model, images):
        return functional.cross_entropy(model(images), torch.arange(len(images)) % 10)

    return Model(make_model, loss_fn, torch.rand(rows, 3, 40, 40))


def llama(width=384, layers=4, rows=2, context=256, vocabulary=4000):
    import transformers

    sizes = {"hidden_size": width, "intermediate_size": width * 43 // 16, "vocab_size": vocabulary}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=layers, num_attention_heads=width // 128
    )
    return Model(
        functools.partial(transformers.LlamaForCausalLM, config),
        lambda model, tokens: model(input_ids=tokens, labels=tokens).loss,
        torch.randint(vocabulary, (rows, context)),
    )


MODELS = {"GPT": gpt, "convnet": convnet, "Llama": llama}
