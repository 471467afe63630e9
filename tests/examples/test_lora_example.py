"""examples/lora.py, on a tiny Llama and on problems that are made here."""

import json
import re
import runpy
import sys

import pytest
import torch

import samerun as sr

from harness import ROOT, Python, run_python, wait_until
from reading import reference_module
from workloads import journal

pytestmark = pytest.mark.engines

EXAMPLE = ROOT / "examples/lora.py"
OFFLINE = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
PROBLEMS = [
    {"question": f"{n}*{n}?" + " Well?" * (n % 3), "answer": f"#### {n * n}"} for n in range(99)
]
STEPS = 40


@pytest.fixture
def transformers(monkeypatch, tmp_path):
    """Also write the model and the problems to `tmp_path`, and go there."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    reference_module("peft")
    transformers = reference_module("transformers")
    from tokenizers.pre_tokenizers import ByteLevel

    symbols = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained("model")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=257, num_hidden_layers=2, initializer_range=0.3
    )
    sr.seed_all(0)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    (tmp_path / "math.jsonl").write_text("".join(json.dumps(each) + "\n" for each in PROBLEMS))
    return transformers


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_packed_loss_is_that_of_each_answer_alone(transformers, attention):
    example = runpy.run_path(EXAMPLE)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "model", attn_implementation=attention
    )
    problems = [*PROBLEMS[:7], {"question": "Too long?" * 20, "answer": "Yes."}]
    rows = example["packed"](sr.Dataset(problems), tokenizer, 110)
    [batch] = sr.Loader(rows, global_batch_size=len(rows), output="torch")
    assert batch["segments"].max() > 1 > batch["segments"].min()
    total, count, _ = example["answer_loss"](model, batch)
    expected_total, expected_count = 0.0, 0
    for problem in problems[:7]:
        text = f"Question: {problem['question']}\nAnswer: {problem['answer']}<|endoftext|>"
        ids = tokenizer(text, return_tensors="pt").input_ids
        labels, answer_size = ids.clone(), len(problem["answer"]) + 2  # with a space and the end
        labels[:, :-answer_size] = -100
        expected_total += model(ids, labels=labels).loss.item() * answer_size
        expected_count += answer_size
    assert count == expected_count
    assert total.item() == pytest.approx(expected_total, rel=1e-5)  # float32 sums of other shapes


def test_a_killed_run_ends_on_the_unbroken_digest_and_peft_opens_its_adapter(
    transformers, tmp_path, monkeypatch, capsys
):
    import peft

    job = [
        EXAMPLE,
        "math.jsonl",
        "--model",
        "model",
        "--length",
        96,
        "--every",
        5,
        "--steps",
        STEPS,
    ]
    where, folder = {"cwd": tmp_path, "env": OFFLINE}, tmp_path / "runs/lora"
    with Python(*job, **where) as killed:
        wait_until(
            lambda: any(folder.glob("checkpoints/step-*")) or killed.process.poll(), "a save"
        )
        killed.process.kill()
        assert killed.wait().code == -9, killed.output
    resumed = run_python("-m", "samerun", "launch", "-n", 2, *job, **where)
    assert resumed.code == 0, resumed.output
    assert "Warning" not in resumed.output
    first, second = (line for line in journal(folder) if line.get("event") == "start")
    assert (first["world_size"], second["world_size"]) == (1, 2)
    assert 0 < second["at_step"] < STEPS

    # The unbroken run is in this process, so that its model can be compared with the adapter.
    trained, get_peft_model = [], peft.get_peft_model
    monkeypatch.setattr(
        peft, "get_peft_model", lambda *a: trained.append(get_peft_model(*a)) or trained[0]
    )
    monkeypatch.setattr(sys, "argv", [*map(str, job), "--folder", "unbroken"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    [digest] = re.findall("digest [0-9a-f]{64}", capsys.readouterr().out)
    assert digest in resumed.output
    names = ["step", "loss", "accuracy", "validation_loss", "validation_accuracy"]
    history = sr.history(folder).select(names).to_pydict()
    assert history == sr.history("unbroken").select(names).to_pydict()
    assert history["validation_loss"][-1] < history["validation_loss"][4]

    base, ids = transformers.AutoModelForCausalLM.from_pretrained("model"), torch.arange(9)[None]
    with torch.no_grad():
        untrained = base(ids).logits
        opened = peft.PeftModel.from_pretrained(base, folder / "adapter")(ids).logits
        assert torch.equal(opened, trained[0].eval()(ids).logits)
    assert not torch.equal(opened, untrained)
