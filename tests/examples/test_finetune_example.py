"""examples/finetune.py, on a tiny GPT-2 and on texts that are made here."""

import json
import random
import re
import runpy

import pytest
import torch

import samerun as sr

from harness import ROOT, Python, run_python, wait_until
from reading import reference_module

pytestmark = pytest.mark.engines

EXAMPLE = ROOT / "examples/finetune.py"
OFFLINE = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
STEPS = 40


@pytest.fixture
def transformers(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return reference_module("transformers")


def tiny_model(transformers, **options):
    sr.seed_all(0)
    sizes = {"vocab_size": 257, "n_positions": 64, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=256, eos_token_id=256, **options)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_packed_loss_is_that_of_each_document_alone(transformers, attention):
    model = tiny_model(transformers, attn_implementation=attention, initializer_range=0.5)
    model.double().eval()
    packed_loss = runpy.run_path(EXAMPLE)["packed_loss"]
    documents = [b"To be,", b"or not to be:", b"that is the question", b"?", b"Ay."]
    rows = sr.Dataset(documents).pack(length=25, split_documents=False)
    [batch] = sr.Loader(rows, global_batch_size=2, output="torch")
    assert not batch["segments"].all()
    total, targets = packed_loss(model, batch)
    alone = sum(
        torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum")
        for ids in (torch.tensor(list(document)) for document in documents)
    )
    assert targets == sum(len(document) - 1 for document in documents)
    assert total.item() == pytest.approx(alone.item(), rel=1e-12)  # sums of other shapes


def write_inputs(transformers, folder):
    from tokenizers.pre_tokenizers import ByteLevel

    symbols = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder / "model")
    tiny_model(transformers).save_pretrained(folder / "model")
    draw = random.Random(0)
    problems = [{"question": f"{n} times {n}?", "answer": f"#### {n * n}"} for n in range(99)]
    (folder / "math.jsonl").write_text("".join(json.dumps(each) + "\n" for each in problems))
    speeches = [" ".join(draw.choices(["to", "be", "or", "not"], k=n % 30)) for n in range(99)]
    (folder / "plays.txt").write_text("\n\n".join(speeches))


def test_a_killed_run_resumes_on_two_ranks_and_ends_on_the_unbroken_digest(transformers, tmp_path):
    write_inputs(transformers, tmp_path)
    job = EXAMPLE, "math.jsonl", "plays.txt", "--model", "model", "--length", 64
    job += "--checkpoint-every", 5, "--steps"
    where = {"cwd": tmp_path, "env": OFFLINE}
    with (
        Python(*job, STEPS, "--folder", "unbroken", **where) as unbroken,
        Python(*job, 10**6, **where) as killed,
    ):
        wait_until(lambda: "step 7:" in killed.output or killed.process.poll(), "eight steps")
        killed.process.kill()
        assert killed.wait().code == -9, killed.output
        resumed = run_python("-m", "samerun", "launch", "-n", 2, *job, STEPS, **where)
        expected = unbroken.wait()
    assert (expected.code, resumed.code) == (0, 0), expected.output + resumed.output
    assert "step 0:" not in resumed.output
    assert f"step {STEPS - 1}:" in resumed.output
    [digest] = re.findall("digest [0-9a-f]{64}", expected.output)
    assert digest in resumed.output
