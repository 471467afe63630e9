"""Fine-tune a language model on GSM8K and Shakespeare: tokenised, filtered, packed and blended.

Kill it at any time and start it again, on any number of ranks: it ends on the same digest.

python examples/finetune.py gsm8k.jsonl shakespeare.txt
samerun launch -n 2 examples/finetune.py gsm8k.jsonl shakespeare.txt
"""

import argparse
from pathlib import Path

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import samerun as sr
from samerun.torch import Run, init

SHORTEST = 8  # tokens; less is a speaker's name with no speech


def blend(gsm8k, shakespeare, tokenizer, length):
    def tokenise(text):
        return {"ids": [*tokenizer.encode(text, verbose=False), tokenizer.eos_token_id]}

    def documents(texts):
        return texts.map(tokenise).filter(lambda row: len(row["ids"]) >= SHORTEST).cache()

    problems = sr.read(gsm8k).map(lambda row: f"{row['question']}\n{row['answer']}")
    speeches = sr.Dataset(Path(shakespeare).read_text(encoding="utf-8").split("\n\n"))
    sources = {
        # An answer needs its question, so a problem stays whole. A speech may run on.
        "gsm8k": documents(problems).pack(length=length, column="ids", split_documents=False),
        "shakespeare": documents(speeches).pack(length=length, column="ids"),
    }
    return sr.Mix(sources, weights={"gsm8k": 2, "shakespeare": 1})


def packed_loss(model, batch):
    """Return the summed loss and its number of targets, as if each segment were on its own."""
    tokens, segments = batch["tokens"], batch["segments"]
    may_attend = (segments[:, None, :, None] == segments[:, None, None, :]).tril()
    mask = torch.where(may_attend, 0.0, -torch.inf).to(model.dtype)
    output = model(tokens, position_ids=batch["positions"], attention_mask=mask, use_cache=False)
    is_target = (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)
    logits, targets = output.logits[:, :-1][is_target], tokens[:, 1:][is_target]
    return functional.cross_entropy(logits, targets, reduction="sum"), len(targets)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gsm8k", help="JSON Lines with a question and an answer on each")
    parser.add_argument("shakespeare", help="text, with an empty line between speeches")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--folder", default="runs/finetune")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=512, help="tokens in a row")
    parser.add_argument("--global-batch-size", type=int, default=6)
    parser.add_argument("--checkpoint-every", type=int, default=20)
    args = parser.parse_args()

    device = init()
    sr.seed_all(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    loader = sr.Loader(
        blend(args.gsm8k, args.shakespeare, tokenizer, args.length),
        global_batch_size=args.global_batch_size,
        micro_batch_size=1,
        shuffle=True,
        seed=7,
        output="torch",
    )
    run = Run(
        args.folder,
        model=model,
        optimizer=optimizer,
        loader=loader,
        checkpoint_every=args.checkpoint_every,
    )
    for step in run.steps(until=args.steps):
        loss = run.backward(step, lambda batch: packed_loss(model, batch))
        run.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        if loader.world.rank == 0:
            print(f"step {step.number}: loss {loss:.4f}", flush=True)
    if loader.world.rank == 0:
        print(f"digest {run.digest()}")


if __name__ == "__main__":
    main()
