"""The exact `Trainer`, in the three starts that `exact_cases` describes."""

import shutil
import signal
import sys
from pathlib import Path

import datasets
import exact_cases as cases
import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import trl
from engines.trainers.trainer_cases import refusal, write

import samerun as sr
import samerun.transformers
from samerun.torch import Run

BY_EPOCH = {"eval_strategy": "epoch", "num_train_epochs": 9, "max_steps": -1, "eval_on_start": True}
WATCHING = {"metric_for_best_model": "loss", "lr_scheduler_type": "reduce_lr_on_plateau"}
CASES = {
    "tokens": {"eval_strategy": "steps", "eval_steps": 2, "include_num_input_tokens_seen": "all"},
    "rows": {},
    "bf16": {"bf16": True, "gradient_checkpointing": True},
    "pairwise": {},
    "mix": {},
    "stream": {},
    "steered": BY_EPOCH | WATCHING | {"lr_scheduler_kwargs": {"patience": 0, "factor": 0.7}},
    "sft": {"eval_strategy": "steps", "eval_steps": 4, "bf16": False},
    "sft, tokenized": {"dataset_kwargs": {"skip_prepare_dataset": True}, "bf16": False},
}
STEPS, RATE, LIMIT = 7, 0.05, 0.5
LORA = {"r": 2, "lora_dropout": 0.2, "task_type": "CAUSAL_LM", "target_modules": ["q_proj"]}


class Trainer(samerun.transformers.Trainer):
    """A user's subclass, whose method comes before samerun's."""

    dies_at = None

    def training_step(self, model, inputs, *args):
        assert len(inputs["input_ids"]) <= 3
        if self.state.global_step == self.dies_at and self.args.process_index == 1:
            cases.die()
        return super().training_step(model, inputs, *args)


class SFTTrainer(samerun.transformers.Trainer, trl.SFTTrainer):
    pass


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(cases.VOCABULARY, 8)
        self.norm, self.head = torch.nn.BatchNorm1d(8), torch.nn.Linear(8, cases.VOCABULARY)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.norm(self.embedding(input_ids).transpose(1, 2)).mean(2)
        logits = self.head(F.dropout(hidden, 0.2, self.training))
        return {"loss": F.cross_entropy(logits, input_ids[:, 0]), "logits": logits}


def model_of(name):
    sr.seed_all(0)
    if name == "rows":
        return Classifier()
    config = transformers.LlamaConfig(
        vocab_size=cases.VOCABULARY,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        attention_dropout=0.2,
    )
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    words = {f"w{number}": number for number in range(cases.VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"pad_token": "w0", "eos_token": "w2"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def texts(count):
    rows = (" ".join(f"w{3 + n * i % 13}" for i in range(2 + n % 6)) for n in range(count))
    return datasets.Dataset.from_dict({"text": list(rows)})


def trainer_of(name, folder, **changes):
    usual = {"max_steps": STEPS, "learning_rate": RATE, "max_grad_norm": LIMIT, "warmup_steps": 2}
    usual |= {"save_steps": 1, "logging_steps": 1, "optim": "adamw_torch", "weight_decay": 0.0}
    usual |= {"use_cpu": True, "disable_tqdm": True, "per_device_eval_batch_size": 2}
    arguments = usual | CASES[name] | changes
    if name.startswith("sft"):
        is_text = name == "sft"
        sizes = {"global_batch_size": 10, "micro_batch_size": 3, "shuffle": True}
        return SFTTrainer(
            model_of(name),
            trl.SFTConfig(folder, **arguments),
            train_dataset=sr.Loader(texts(cases.ROWS), **sizes) if is_text else cases.loader(),
            eval_dataset=texts(7) if is_text else None,
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(**LORA),
            exact=True,
        )
    return Trainer(
        model_of(name),
        transformers.TrainingArguments(folder, **arguments),
        data_collator=cases.padded,
        train_dataset=cases.loader(name),
        eval_dataset=cases.held_out(),
        callbacks=[transformers.EarlyStoppingCallback(2)] if name == "steered" else [],
        exact=True,
        summation="pairwise" if name == "pairwise" else "ordered",
    )


def trained(name, folder, checkpoint=None, **changes):
    trainer = trainer_of(name, folder, **changes)
    trainer.train(checkpoint and str(checkpoint))
    state = trainer.state
    counts = {"steps": state.global_step, "tokens": state.num_input_tokens_seen}
    return cases.outcome(trainer.model, folder) | counts


def by_a_run(name):
    """Train as the docs define it, with none of the adapter's code."""
    model, collate = model_of(name), cases.padded
    if name == "sft, tokenized":
        made = trainer_of(name, "unused")  # TRL adds the adapters, and its own head.
        model, collate = made.model, made.data_collator

    def loss_fn(batch):
        if name == "rows":
            return model(**batch)["loss"]
        labels = batch.pop("labels")
        if name == "sft, tokenized":
            output = model(**batch, labels=labels, fused_lm_head=True, use_cache=False)
            return -output.log_probs.sum(), int(output.label_mask.sum())
        with torch.autocast("cpu", torch.bfloat16, enabled=name == "bf16"):
            logits = model(**batch).logits
        targets = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
        total = F.cross_entropy(logits.float().flatten(0, 1), targets, reduction="sum")
        return total, int((targets != -100).sum())

    trainable = [parameter for parameter in model.train().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, RATE, weight_decay=0.0)
    scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, STEPS)
    run = Run(
        f"run/{name}",
        model=model,
        optimizer=optimizer,
        loader=cases.loader(name, collate=collate),
        extras={"scheduler": scheduler},
        summation="pairwise" if name == "pairwise" else "ordered",
    )
    for step in run.steps(until=STEPS):
        run.backward(step, loss_fn)
        run.clip_grad_norm(LIMIT)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return cases.outcome(model, f"run/{name}")


def whole(start):
    report = {name: trained(name, f"{start}/{name}") for name in CASES}
    trainer = trainer_of("tokens", "unused")
    predicted = trainer.predict(cases.held_out(micro_batch_size=2))
    report["predicted"] = [predicted.label_ids.tolist(), predicted.metrics["test_loss"]]
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1).flatten()
    report["flattened"] = trainer.predict(cases.held_out()).predictions.tolist()

    trainer = trainer_of("tokens", f"{start}/stopped")
    trainer.add_callback(StopsOnOneRank())
    trainer.train()
    report["stopped"] = trainer.state.global_step
    sizes = {"global_batch_size": 4, "micro_batch_size": 2}
    sft, tokenized = trainer_of("sft", "unused"), trainer_of("sft, tokenized", "unused")
    losses = sft.evaluate(sr.Loader(texts(7), **sizes)), tokenized.evaluate(cases.held_out())
    return report | {"sft on loaders": [each["eval_loss"] for each in losses]}


class StopsOnOneRank(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 2 and args.process_index == 0


def two():
    warned = cases.warned(lambda: write("two", {"two": whole("two")}))
    write("warned", {"warned": warned})
    trainer = trainer_of("tokens", "killed run", save_steps=2)
    trainer.dies_at = 5
    trainer.train()


def three():
    report = {"three": whole("three")}
    trainer = trainer_of("tokens", "killed run", save_steps=2)
    trainer.train(resume_from_checkpoint=True)
    write("three", report | {"killed": cases.outcome(trainer.model, "killed run")})


def one():
    report = {"one": whole("one"), "resumed": {}}
    report["run"] = {name: by_a_run(name) for name in CASES if name not in ("steered", "sft")}
    for name in CASES:
        report["resumed"][name] = {}
        for checkpoint in sorted(Path("two", name).glob("checkpoint-*")):
            folder = shutil.copytree(checkpoint.parent, Path("resumed", name, checkpoint.name))
            outcome = trained(name, str(folder), folder / checkpoint.name, save_strategy="no")
            report["resumed"][name][checkpoint.name] = outcome
    report["golden"] = cases.resumed_from_golden(
        "transformers", lambda folder: trained("rows", str(folder), folder / "checkpoint-4")
    )
    write("one", report | {"mishaps": mishaps(), "refused": refusals()})


def mishaps():
    found = {}

    def resume(label, name="tokens", **changes):
        def call():
            found[label] = trained(name, label, f"{label}/checkpoint-{STEPS - 1}", **changes)

        warned = cases.warned(call)
        found[label]["warned"] = warned

    shutil.copytree("two/tokens", "torn", ignore=shutil.ignore_patterns(f"checkpoint-{STEPS}"))
    Path(f"torn/checkpoint-{STEPS - 1}/trainer_state.json").write_text('{"best_gl')
    resume("torn")
    shutil.copytree("two/tokens", "precision")
    resume("precision", bf16=True)

    trainer = trainer_of("sft", "base")
    trainer.model.get_input_embeddings().weight.data.add_(1)
    found["base"] = cases.warned(lambda: trainer.train("two/sft/checkpoint-6"))

    trainer = trainer_of("tokens", "one/tokens", max_steps=2, save_steps=2)
    trainer.train()
    trainer = trainer_of("tokens", "one/tokens", max_steps=3, save_strategy="no")
    trainer.train(resume_from_checkpoint=True)
    found["over an older run"] = sr.history("one/tokens")["step"].to_pylist()

    trained("tokens", "one/tokens", max_steps=1, save_strategy="no")
    trainer = trainer_of("tokens", "one/tokens", max_steps=2, save_strategy="no")
    found["none of its own"] = cases.warned(lambda: trainer.train(resume_from_checkpoint=True))

    class Terminates(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == STEPS:
                signal.raise_signal(signal.SIGTERM)

    trainer = trainer_of("tokens", "last step", save_strategy="no")
    trainer.add_callback(Terminates())
    try:
        trainer.train()
    except SystemExit as stop:
        found["last step"] = [stop.code, trained("tokens", "last step", "last step/checkpoint-7")]
    return found


def refusals():
    def attempt(data=None, **changes):
        trainer = trainer_of("tokens", "refused", **changes)
        trainer.train_dataset = data or trainer.train_dataset
        trainer.train()

    def with_arguments(**attributes):
        arguments = transformers.TrainingArguments("refused", use_cpu=True)
        vars(arguments).update(attributes)  # Their own checks would want a GPU.
        Trainer(model_of("rows"), arguments, train_dataset=cases.loader(), exact=True)

    trained("tokens", "only model", max_steps=1, save_only_model=True)
    return {
        "gradient_accumulation_steps=2": refusal(lambda: attempt(gradient_accumulation_steps=2)),
        "DeepSpeed": refusal(lambda: with_arguments(deepspeed="config.json")),
        "fp16": refusal(lambda: with_arguments(fp16=True)),
        "FSDP": refusal(lambda: with_arguments(fsdp=True)),
        "micro_batch_size": refusal(lambda: attempt(cases.loader(micro_batch_size=None))),
        "samerun.Loader(": refusal(lambda: attempt([cases.padded])),
        "save_only_model": refusal(lambda: trained("tokens", "x", "only model/checkpoint-1")),
    }


if __name__ == "__main__":
    {"two": two, "three": three, "one": one}[sys.argv[1]]()
