"""Train a tiny language model with the Hugging Face Trainer, to the same weights on any ranks.

python examples/frameworks/train_transformers.py
samerun launch -n 2 examples/frameworks/train_transformers.py
"""

from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

import samerun as sr
from samerun.transformers import Trainer


def sample(number):
    tokens = (number + torch.arange(16)) % 32
    return {"input_ids": tokens, "labels": tokens}


parts = sr.Dataset(range(501)).map(sample).split({"train": 0.9, "val": 0.1})
sr.seed_all(0)
config = GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
folder = Path("runs/transformers")
trainer = Trainer(
    GPT2LMHeadModel(config),
    TrainingArguments(
        str(folder),
        num_train_epochs=3,
        learning_rate=1e-2,
        save_steps=10,
        use_cpu=not torch.accelerator.is_available(),
    ),
    train_dataset=sr.Loader(parts["train"], global_batch_size=24, micro_batch_size=8, shuffle=True),
    eval_dataset=sr.Loader(parts["val"], global_batch_size=24),
    exact=True,
)
trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"Held-out loss after {trainer.state.global_step} steps: {loss:.3f}")
