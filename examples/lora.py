"""Teach a language model to solve GSM8K's problems with LoRA, on packed rows with masked prompts.

Kill it at any time and start it again, on any number of ranks: it ends on the same digest.
`PeftModel.from_pretrained(base_model, "runs/lora/adapter")` opens the result.

python examples/lora.py gsm8k.jsonl
samerun launch -n 2 examples/lora.py gsm8k.jsonl
samerun show runs/lora
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import samerun as sr
from samerun.torch import Run, init

IGNORED = -100


def packed(problems, tokenizer, length):
    def tokenise(problem):
        prompt = tokenizer.encode(f"Question: {problem['question']}\nAnswer:")
        answer = tokenizer.encode(f" {problem['answer']}", add_special_tokens=False)
        answer.append(tokenizer.eos_token_id)
        return {"ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}

    # No problem is cut, so each answer sees its question, and each segment starts with no label.
    documents = problems.map(tokenise).cache().filter(lambda row: len(row["ids"]) <= length)
    return documents.pack(length=length, carry={"labels": IGNORED}, split_documents=False)


def answer_loss(model, batch):
    """Return the answers' summed loss, their number of tokens, and counts for an accuracy."""
    tokens, segments = batch["tokens"], batch["segments"]
    may_attend = (segments[:, None, :, None] == segments[:, None, None, :]).tril()
    mask = torch.where(may_attend, 0.0, -torch.inf).to(model.dtype)
    output = model(tokens, position_ids=batch["positions"], attention_mask=mask, use_cache=False)
    labels = batch["labels"][:, 1:]
    logits, targets = output.logits[:, :-1][labels != IGNORED], labels[labels != IGNORED]
    counts = {"correct": (logits.argmax(1) == targets).sum(), "tokens": len(targets)}
    return functional.cross_entropy(logits, targets, reduction="sum"), len(targets), counts


def validate(run, model, loader):
    def sums(batch):
        loss, _, counts = answer_loss(model, batch)
        return {"loss": loss, **counts}

    totals = run.evaluate(loader, sums)
    return {
        "validation_loss": totals["loss"] / totals["tokens"],
        "validation_accuracy": totals["correct"] / totals["tokens"],
    }


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("gsm8k", help="JSON Lines with a question and an answer on each")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name or a folder")
    parser.add_argument("--folder", type=Path, default="runs/lora")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=512, help="tokens in a row")
    parser.add_argument("--global-batch-size", type=int, default=4)
    parser.add_argument("--every", type=int, default=20, help="steps between validations and saves")
    return parser.parse_args()


def main():
    args = arguments()
    device = init()
    sr.seed_all(0)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=8, lora_dropout=0.05)
    model = get_peft_model(base, lora).to(device).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    scheduler = get_cosine_schedule_with_warmup(optimizer, args.steps // 20, args.steps)

    problems = sr.read(args.gsm8k).split({"train": 0.97, "validation": 0.03})
    rows = {name: packed(each, tokenizer, args.length) for name, each in problems.items()}
    loader_of = partial(sr.Loader, global_batch_size=args.global_batch_size, micro_batch_size=1)
    loader = loader_of(rows["train"], shuffle=True, seed=7, output="torch")
    validation = loader_of(rows["validation"], output="torch")

    run = Run(
        args.folder,
        model=model,
        optimizer=optimizer,
        loader=loader,
        extras={"scheduler": scheduler},
        checkpoint_every=args.every,
    )
    for step in run.steps(until=args.steps):
        run.backward(step, partial(answer_loss, model))
        run.clip_grad_norm(1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        run.log({"accuracy": run.sums["correct"] / run.sums["tokens"]})
        if (step.number + 1) % args.every == 0:
            run.log(validate(run, model, validation))
    if loader.world.rank == 0:
        model.save_pretrained(args.folder / "adapter")
        print(f"digest {run.digest()}")


if __name__ == "__main__":
    main()
