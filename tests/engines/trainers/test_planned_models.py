"""Hugging Face's models under a memory plan."""

import pytest

from samerun.torch._planner.plan import basis_of

from reading import reference_module
from references.planned import TOKENS, Case

pytestmark = pytest.mark.engines
SIZES = {"vocab_size": 50, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {
    "llama": {**SIZES, "intermediate_size": 160, "attention_dropout": 0.1},
    "gpt2": SIZES,
    "opt": {**SIZES, "ffn_dim": 160},
}


def loss_fn(model, tokens):
    return model(input_ids=tokens, attention_mask=tokens > 0, labels=tokens).loss


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


def from_config(kind, **options):
    import transformers

    config = transformers.AutoConfig.for_model(kind, **options)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("kind", [*CONFIGS, "pretrained"])
def test_a_model_with_its_cache_of_keys_keeps_the_plain_loops_bits(tmp_path, kind):
    reference_module("transformers")

    def make_model():
        import transformers

        if kind in CONFIGS:
            return from_config(kind, **CONFIGS[kind])
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model").train()

    def make_plan(case):
        plan = case.forced("FSDP2", recomputed=2, gathered=1, offloaded=16)
        assert not basis_of(plan).profile.is_real
        return plan

    from_config("llama", **CONFIGS["llama"]).save_pretrained(tmp_path / "model")
    case = Case(make_model, loss_fn, TOKENS)
    assert case.train(tmp_path / "run", 2, 3, make_plan)[0] == case.plain(3)


def test_a_llama_of_7_billion_parameters_is_sized_from_its_config():
    reference_module("transformers")
    basis = basis_of(Case(lambda: from_config("llama"), loss_fn, TOKENS).plan("24GB", ranks=8))
    assert not basis.profile.is_real
    assert basis.choice.sharding == "FSDP2"
    buffers = 2 * 64 * 4
    assert basis.costs.parts(basis.choice)["weights"] == 6_738_415_616 * 4 // 8 + buffers
