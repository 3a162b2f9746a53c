"""Models as people have them: other architectures, adapters, and ways to save memory."""

from pathlib import Path

import pytest
import torch
from helpers import collect, fit, small_ppo
from peft import LoraConfig, get_peft_model
from tiny_language import plain_log_probs, save_model, small_agent, small_prompts
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from ppo_lightning import Objective, PPOWarning
from ppo_lightning.errors import SettingError
from ppo_lightning.language import logits, sharing, trunk

ALIKE = ["the film was so", "the film was bad", "the film was good", "so"]


def gradients(model, log_probs):
    model.zero_grad()
    (log_probs * torch.linspace(-1, 1, log_probs.numel()).view_as(log_probs)).sum().backward()
    return {name: each.grad for name, each in model.named_parameters()}


def kept_for_backward(function):
    """Its result, and the size of each tensor that autograd keeps."""
    sizes = []

    def note(tensor):
        sizes.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return function(), sizes


@pytest.mark.parametrize(
    ("kind", "logits_known"), [("gpt2", True), ("gemma2", True), ("gemma2", False), ("mamba", True)]
)
def test_shared_passes_give_the_plain_probabilities_and_gradients(kind, logits_known, monkeypatch):
    monkeypatch.setattr(sharing, "CALL_ON_A_CPU", 0)
    if not logits_known:  # as if it were an architecture with a last step that we do not know
        monkeypatch.setattr(logits, "finish", lambda raw, _: raw)
    folder = save_model(kind=kind)
    agent, plain = small_agent(folder), AutoModelForCausalLM.from_pretrained(folder)
    batch = collect(small_prompts(prompts=ALIKE, num_envs=24, responses_per_prompt=6), agent)
    expected, found = plain_log_probs(plain, batch), agent(batch)["log_prob"]
    assert agent.policy.scores_in_chunks == logits_known
    assert_close(batch["old_log_prob"], expected)
    assert_close(found, expected)
    assert_close(gradients(agent.policy.network, found), gradients(plain, expected))


@pytest.mark.parametrize("kind", ["bart", "llama4_text", "phi3"])
def test_a_model_that_notices_padding_or_length_still_gives_the_plain_probabilities(kind):
    folder = save_model(kind=kind)
    agent, plain = small_agent(folder), AutoModelForCausalLM.from_pretrained(folder)
    batch = collect(small_prompts(), agent)
    with torch.no_grad():
        agent.value_head.weight.normal_()
        scored, expected = agent(agent.annotate(batch)), plain_log_probs(plain, batch)
        alone = torch.cat([agent.values(row)[0] for row in batch.split(1)])
    for key in ("old_log_prob", "log_prob", "reference_log_prob"):
        assert_close(scored[key] * batch["valid"], expected, atol=1e-4, rtol=0)
    assert_close(scored["old_value"] * batch["valid"], alone * batch["valid"], atol=1e-4, rtol=0)


def test_rwkv_whose_cache_mixes_the_rows_of_a_batch_is_refused_or_right():
    folder = save_model(kind="rwkv")
    try:
        batch = collect(small_prompts(), small_agent(folder))
    except SettingError as error:
        assert "sampled in a batch" in str(error)
    else:  # transformers has mended it
        plain = AutoModelForCausalLM.from_pretrained(folder)
        assert_close(batch["old_log_prob"], plain_log_probs(plain, batch))


def test_texts_on_both_sides_of_long_ropes_threshold_are_refused():
    agent = small_agent(save_model(kind="phi3"))
    with pytest.raises(SettingError, match=r"over 8 tokens on another scale.* to 11\. Keep"):
        collect(small_prompts(rollout_steps=6), agent)


def test_a_model_whose_batches_disagree_with_its_plain_pass_is_refused():
    agent, data = small_agent(), small_prompts()
    agent.build(data.spaces, critic=False)
    last = agent.policy.network.transformer.ln_f
    last.register_forward_hook(lambda _, __, output: output * output.shape[1])
    with pytest.raises(SettingError, match=r"other log-probabilities.* another architecture"):
        data.start(agent, 0)


def test_logits_are_made_in_chunks_for_response_tokens_alone(monkeypatch):
    agent, made = small_agent(), []
    batch = collect(small_prompts(num_envs=6), agent)
    whole = gradients(agent, agent(batch)["log_prob"])
    monkeypatch.setattr(logits, "LOGITS_PER_CHUNK", 0)
    monkeypatch.setattr(logits, "FEWEST_ROWS", 5)
    head = agent.policy.network.get_output_embeddings()
    head.register_forward_hook(lambda _, __, output: made.append(len(output)))
    scored, kept = kept_for_backward(lambda: agent(batch))
    assert max(made) == 5 and 10 < sum(made) <= batch["valid"].sum() < batch.numel()
    assert {size[0] for size in kept if size[1:] == (8,)} == {made[-1], 16}  # 16: the weights
    assert sum(size == (5, 8) for size in kept) <= 5  # those of one piece
    assert_close(gradients(agent, scored["log_prob"]), whole)


@pytest.mark.parametrize("switched_on", ["by the agent", "in the model"])
def test_gradient_checkpointing_keeps_less_and_changes_nothing(switched_on):
    folder = save_model(kind="opt")
    plain = small_agent(folder)
    saving = small_agent(folder, gradient_checkpointing=switched_on == "by the agent")
    batch = collect(small_prompts(num_envs=32, responses_per_prompt=2), plain)
    saving.build(small_prompts().spaces, critic=False)
    if switched_on == "in the model":
        trunk.switch_on_checkpointing(saving.policy.network)
    found, numbers = [], []
    for agent in (plain, saving):
        scored, kept = kept_for_backward(lambda agent=agent: agent.eval()(batch))
        found.append(gradients(agent.policy, scored["log_prob"]))
        numbers.append(sum(size.numel() for size in kept))
    assert_close(*found)
    assert numbers[1] < numbers[0] / 2
    assert not any(layer.training for layer in saving.modules())


def test_clearing_valid_takes_a_token_out_of_the_loss_and_not_out_of_the_text():
    agent = small_agent()
    batch = collect(small_prompts(num_envs=16), agent)
    batch["valid"][:, 1] = False
    scored = agent(batch)
    assert scored["valid"][:, 2:].any() and scored["log_ratio"].abs().max() < 1e-5


def save_adapter(folder):
    base = AutoModelForCausalLM.from_pretrained(folder)
    config = LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    config.task_type, config.lora_dropout = "CAUSAL_LM", 0.5
    adapted = get_peft_model(base, config).eval()
    adapted.save_pretrained("adapter")
    return adapted


@pytest.mark.parametrize("rank", [None, 2])
def test_training_starts_from_an_adapter_which_stays_the_reference(rank, recwarn):
    start = save_adapter(save_model(kind="llama"))
    agent = small_agent("adapter", lora_rank=rank)
    model = small_ppo(agent=agent, learning_rate=0.05)
    fit(model, small_prompts())
    said = [str(each.message) for each in recwarn if each.category is PPOWarning]
    assert any("continues it as it is" in message for message in said) == (rank is not None)
    agent.serve([Reader()])
    with torch.no_grad():
        batch = agent.annotate(next(iter(small_prompts().start(agent.eval(), 0))))
        assert_close(batch["reference_log_prob"], plain_log_probs(start, batch))
        assert_close(agent(batch)["log_prob"], batch["old_log_prob"])
    assert (batch["old_log_prob"] - batch["reference_log_prob"]).abs().max() > 0.01


def test_an_adapter_is_put_on_the_revision_of_its_base_that_it_names(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    repository = Path("hub/models--someone--tiny")
    (repository / "refs").mkdir(parents=True)
    for branch, commit, kind in (("main", "a" * 40, "gpt2"), ("older", "b" * 40, "llama")):
        folder = save_model(repository / "snapshots" / commit, kind)
        (repository / "refs" / branch).write_text(commit)
    start = save_adapter(folder)
    config = start.active_peft_config
    config.base_model_name_or_path, config.revision = "someone/tiny", "older"
    config.save_pretrained("adapter")
    batch = collect(small_prompts(), small_agent("adapter"))
    assert_close(batch["old_log_prob"], plain_log_probs(start, batch))


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        ("adapter/adapter_config.json", "cannot read .*adapter_config.json"),
        ("adapter/adapter_model.safetensors", "cannot load the adapter 'adapter'"),
        ("tiny/config.json", "cannot load '.*tiny'"),
    ],
)
def test_a_damaged_adapter_is_reported(damaged, message):
    save_adapter(save_model(kind="llama"))
    Path(damaged).write_text("{")
    with pytest.raises(SettingError, match=message):
        small_agent("adapter").build(small_prompts().spaces, critic=False)


class Reader(Objective):
    """A user's, which does not say whether it needs the reference."""

    def forward(self, batch):
        return {"loss": (batch["log_prob"] - batch["reference_log_prob"]).square()}


def test_a_users_part_gets_the_reference_even_when_it_joins_in_mid_run():
    model, data = small_ppo(agent=small_agent()), small_prompts()
    fit(model, data)
    model.objectives["own"], data.total_steps = Reader(), model.env_steps + 1
    assert fit(model, data)[0]["own/loss"] > 0
