"""What is saved is what was trained, and a resume knows what it was trained from."""

import logging
from pathlib import Path

import pytest
import torch
from helpers import fit, small_ppo
from lightning.pytorch.callbacks import BaseFinetuning
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_language import goodness, plain_log_probs, save_model, small_agent, small_prompts
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppo_lightning import (
    ClassifierReward,
    MonteCarlo,
    ReferenceKL,
    WeightedRewards,
    load_policy,
    warm_start,
)
from ppo_lightning.workflows.evaluate import evaluate
from ppo_lightning.workflows.export import export

pytestmark = pytest.mark.filterwarnings("ignore:KL has exploded")

NO_CRITIC = {"estimator": MonteCarlo(1.0, baseline=False), "value_loss": None}
LORA, BF16 = {"lora_rank": 2}, {"frozen_dtype": "bfloat16"}
#: The agent's settings, and what else sets the run apart.
KINDS = {
    "full": ({}, {}),
    "full, no critic": ({"temperature": 0.5}, {"parts": NO_CRITIC}),
    "lora": (LORA, {}),
    "lora, no critic": (LORA | BF16, {"parts": NO_CRITIC}),
    "tied embedding": (LORA | {"lora_targets": ["wte", "c_attn"], "shared": True}, {}),
    "thawed": (LORA, {"thawed": "wte"}),
    "thawed in bf16": (LORA | BF16, {"thawed": "ln_f"}),
    "adapter with embeddings": ({}, {"adapter": {}}),
    "adapter with added tokens": ({}, {"adapter": {"added": ["<think>", "</think>"]}}),
    "adapter with whole layers": (BF16, {"adapter": {"modules_to_save": ["lm_head", "ln_f"]}}),
}


class Thaw(BaseFinetuning):
    """Thaws one layer of the actor's base after the first rollout."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def freeze_before_training(self, pl_module):
        pass

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            layer = pl_module.agent.policy.network.transformer.get_submodule(self.layer)
            self.unfreeze_and_add_param_group(layer, optimizer, lr=0.05)


def save_adapter(folder, added=(), modules_to_save=None):
    """One that carries whole layers unlike its base's: these, or else the embeddings."""
    base, tokenizer = (k.from_pretrained(folder) for k in (AutoModelForCausalLM, AutoTokenizer))
    tokenizer.add_tokens(list(added))
    embeddings = base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    config = LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=modules_to_save)
    config.fan_in_fan_out = True
    adapted = get_peft_model(base, config).eval()
    changed = [each for each in adapted.parameters() if each.requires_grad]
    for weight in changed if modules_to_save else [*changed, embeddings.weight]:
        weight.data += 0.2 * torch.randn_like(weight)
    adapted.save_pretrained("adapter", save_embedding_layers=not modules_to_save)
    tokenizer.save_pretrained("adapter")
    return adapted


def train(agent, data, callbacks=(), resume=False, **parts):
    model = small_ppo(agent=agent, learning_rate=0.05, transforms=[ReferenceKL(0.01)], **parts)
    fit(model, data, callbacks, "run.ckpt" if resume else None)
    if not resume:
        model.trainer.save_checkpoint("run.ckpt")
    return model


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("kind", KINDS)
def test_load_policy_evaluate_and_each_export_act_as_the_live_policy(kind, monkeypatch):
    settings, case = KINDS[kind]
    folder = save_model("tiny", do_sample=True, top_k=1, repetition_penalty=5.0)
    start = AutoModelForCausalLM.from_pretrained(folder)
    if "adapter" in case:
        start, folder = save_adapter(folder, **case["adapter"]), "adapter"
    live, data = small_agent(folder, **settings), small_prompts(2, "tiny_language.goodness")
    train(live, data, [Thaw(case["thawed"])] if "thawed" in case else [], **case.get("parts", {}))
    batch = next(iter(data.start(live.eval(), 0)))
    loaded = load_policy("run.ckpt").agent
    with torch.no_grad():
        expected, found = (agent(agent.annotate(batch.clone())) for agent in (live, loaded))
    assert_close(found.to_dict(), expected.to_dict())
    returns = evaluate("run.ckpt", episodes=16, sample=True)["returns"]
    assert returns == data.evaluate(live, 16, 0, sample=True)

    def assert_gives(model, key):
        plain = plain_log_probs(model, batch, live.temperature)
        rounding = 0.1 if "frozen_dtype" in settings else 1e-4
        assert_close(plain, expected[key] * batch["valid"], atol=rounding, rtol=0)

    assert (expected["log_prob"] - expected["reference_log_prob"]).abs().max() > 0.3
    assert_gives(start, "reference_log_prob")
    policy = load_policy("run.ckpt")
    policy.export("exports/merged")
    with torch.no_grad():  # it still has its adapters, and so its reference
        assert_close(policy.agent(policy.agent.annotate(batch.clone())).to_dict(), found.to_dict())
    if has_adapter := bool(live.lora or "adapter" in case):
        export("run.ckpt", output="exports/adapter", adapter=True)
    monkeypatch.chdir("exports")
    merged = AutoModelForCausalLM.from_pretrained("merged")
    assert_gives(merged, "log_prob")
    if has_adapter:
        assert_gives(AutoPeftModelForCausalLM.from_pretrained("adapter"), "log_prob")
    prompt = torch.tensor([[4, 5, 4]])
    drawn = merged.generate(
        prompt, max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    )
    own = (merged(prompt).logits[:, -1] / live.temperature).softmax(-1)
    assert_close(drawn.scores[0].softmax(-1), own)


def test_a_run_that_thawed_a_weight_saves_it_alone_and_resumes_exactly():
    folder = save_model()

    def run(rollouts, resume=False):
        agent = small_agent(folder, **LORA, **BF16)
        return train(agent, small_prompts(rollouts), [Thaw("ln_f")], resume).state_dict()

    whole = run(4)
    run(2)
    assert_close(run(4, resume=True), whole, atol=0, rtol=0)
    of_base = {key.split(".")[-2] for key in whole if ".policy." in key and "lora_" not in key}
    assert of_base == {"ln_f"}


def test_a_warm_start_takes_a_weight_that_was_thawed():
    folder = save_model()
    trained = train(small_agent(folder, **LORA), small_prompts(), [Thaw("ln_f")])
    model = small_ppo(agent=small_agent(folder, **LORA))
    warm_start(model, small_prompts(), "run.ckpt")
    assert_close(model.agent.state_dict(), trained.agent.state_dict())


def disturb(folder):
    (path,) = Path(folder).glob("*.safetensors")
    weights = {name: each * 1.01 for name, each in load_file(path).items()}
    save_file(weights, path, {"format": "pt"})


@pytest.mark.filterwarnings("ignore:The weights of")
def test_a_resume_names_each_source_that_has_changed(caplog):
    save_adapter(save_model())
    save_model("judge", labels=["bad", "good"])
    Path("p.csv").write_text("prompt,answer\nso,1\nthe film,2\n")

    def run(resume=True, **more):
        rewards = {"judge": ClassifierReward("judge", "good"), **more}
        data = small_prompts(1 + resume, WeightedRewards(rewards), "p.csv")
        caplog.clear()
        with caplog.at_level(logging.INFO):
            train(small_agent("adapter"), data, resume=resume, **NO_CRITIC)
        return next((line for line in caplog.messages if line.startswith("Resuming")), "")

    run(resume=False)
    Path("p.csv").write_text("answer;prompt\r\n1;so\r\n2;the film\r\n")
    assert run().endswith("steps, exactly.")
    assert "the rewards' names and weights" in run(more=goodness)
    Path("p.csv").write_text("prompt,answer\nso,1\nthe film,3\n")
    for folder in ("tiny", "adapter", "judge"):
        disturb(folder)
    said = run()
    assert "not exactly" in said
    for source in ("the prompts", "the base model", "the starting adapter", "the reward model"):
        assert source in said
