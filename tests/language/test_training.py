import json
from pathlib import Path
from statistics import fmean

import pytest
import torch
from helpers import assert_same_run, checkpoint, cli, finish, fit, rows, small_ppo, start
from tiny_language import WORDS, save_model, small_agent, small_prompts, write_config
from transformers import AutoModelForCausalLM, AutoTokenizer
from wandb_files import logged_records

from ppo_lightning import GAE, AdaptiveKLLoss, ClipLoss, MonteCarlo, ReferenceKL, load_policy

SETUPS = {
    "two models": ({}, {"policy_loss": ClipLoss()}),
    "shared trunk": ({"shared": True}, {"policy_loss": AdaptiveKLLoss(target_kl=0.1)}),
    "no critic": ({}, {"estimator": MonteCarlo(1.0, baseline=False), "value_loss": None}),
    # LoRA leaves the output layer frozen, and this small one needs sharpening to favour a word.
    "lora": ({"lora_rank": 8, "temperature": 0.5}, {"learning_rate": 0.02, "update_epochs": 4}),
}


@pytest.mark.parametrize("setup", SETUPS)
def test_learns_to_say_good(setup):
    agent, parts = SETUPS[setup]
    settings = {"estimator": GAE(1.0), "learning_rate": 0.01, "minibatch_size": 64} | parts
    model = small_ppo(agent=small_agent(**agent), transforms=[ReferenceKL(0.01)], **settings)
    data = small_prompts(rollouts=9, num_envs=32)
    history = fit(model, data)
    assert history[0]["episode/return"] < 0.25
    assert fmean(data.evaluate(model.agent, episodes=64, seed=0, sample=True)) > 0.7
    assert max(row["policy/first_ratio_error"] for row in history) < 1e-4
    assert history[-1]["reference_kl/per_response"] > 1


def test_accumulation_takes_the_steps_of_whole_minibatches():
    folder, weights = save_model(), []
    for parts in (1, 3):
        model = small_ppo(
            agent=small_agent(folder),
            accumulation=parts,
            optimizer=torch.optim.SGD,
            learning_rate=0.1,
        )
        fit(model, small_prompts())
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


def test_outside_the_update_responses_are_scored_as_many_at_once_as_is_set(monkeypatch):
    agent, sizes = small_agent(responses_per_pass=3), []
    score = agent.score

    def noting(batch):
        if not torch.is_grad_enabled():
            sizes.append(len(batch))
        return score(batch)

    monkeypatch.setattr(agent, "score", noting)
    fit(small_ppo(agent=agent), small_prompts(), max_epochs=1)
    assert sizes == [3, 3, 2]


def test_mixed_precision_trains_over_frozen_weights_in_bf16():
    model = small_ppo(agent=small_agent(lora_rank=2, frozen_dtype="bfloat16"), learning_rate=0.01)
    history = fit(model, small_prompts(), precision="bf16-mixed")
    assert history[0]["policy/first_ratio_error"] < 0.1 and history[-1]["policy/kl"] > 0
    kinds = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


def test_while_the_critic_warms_up_the_actor_stays_the_reference():
    model = small_ppo(agent=small_agent(), critic_warmup_steps=10_000)
    fit(model, small_prompts())
    agent = model.agent
    torch.testing.assert_close(agent.policy.state_dict(), agent.reference.state_dict())
    assert agent.value_head.weight.any()


@pytest.fixture
def command():
    return write_config(lora_rank=2)


def test_a_resumed_run_equals_an_unbroken_one_and_saves_no_frozen_weight(command):
    assert cli(*command, "--run_dir=whole") == 0
    assert cli(*command, "--run_dir=broken", "--data.total_steps=40") == 0
    assert cli(*command, "--run_dir=broken", "--resume=auto") == 0
    assert_same_run("whole", "broken")
    saved = [key for key, value in checkpoint("whole")["state_dict"].items() if value.numel() > 1]
    assert {key.split(".")[1] for key in saved if "lora_" in key} == {"policy", "critic"}
    assert {key.split(".")[1] for key in saved if "lora_" not in key} == {"value_head"}
    first = rows("whole")[0]
    assert int(first["env_steps"]) == pytest.approx(8 * float(first["episode/length"]))


def test_two_processes_train_one_model_and_wandb_gets_samples(command):
    flags = ["--trainer.devices=2", "--trainer.strategy=ddp", "--trainer.accelerator=cpu"]
    flags += ["--trainer.callbacks=user_parts.SaveEachRank", "--run_dir=run"]
    output = finish(start(*command, *flags, WANDB_MODE="offline"))
    assert "warn" not in output.lower()
    first, second = (torch.load(f"run/rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    assert not torch.equal(first["actions"], second["actions"])
    keys = {i.key or i.nested_key[0] for r in logged_records("run") for i in r.history.item}
    assert {"samples", "reference_kl/per_response"} <= keys
    for line in Path("run/samples.jsonl").read_text().splitlines():
        sample = json.loads(line)
        assert sample["reward"] == sample["response"].split().count("good") / 4


def test_reinforce_plus_plus_is_a_config_and_builds_no_critic(command):
    assert cli(*command, "--config=reinforce_plus_plus", "--run_dir=run") == 0
    assert not [key for key in checkpoint("run")["state_dict"] if "critic" in key or "value" in key]
    assert load_policy("run").agent.critic is None


@pytest.mark.parametrize("rank", ["2", "null"])
def test_the_export_evaluate_and_predict_agree(command, rank, capsys):
    assert cli(*command, f"--model.agent.lora_rank={rank}", "--run_dir=run") == 0
    assert cli("export", "run", "--output=tuned") == 0
    assert not list(Path("tuned").glob("adapter*"))
    assert cli("export", "run", "--output=small", "--adapter") == (2 if rank == "null" else 0)
    tuned, before = map(AutoModelForCausalLM.from_pretrained, ("tuned", "tiny"))
    tokenizer, policy = AutoTokenizer.from_pretrained("tuned"), load_policy("run")
    tokens = tokenizer("the film was", return_tensors="pt")["input_ids"]
    logits = tuned(tokens).logits
    torch.testing.assert_close(logits, policy.agent.policy.network(tokens).logits)
    assert not torch.allclose(logits, before(tokens).logits, atol=0.01)

    said = [WORDS[token] for token in tuned.generate(tokens, max_new_tokens=4)[0, 3:] if token]
    assert policy.predict("the film was").split() == said
    Path("other.txt").write_text("the film was")
    capsys.readouterr()
    assert cli("evaluate", "run", "--prompts=other.txt", "--episodes=1", "--json") == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [said.count("good") / 4]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.agent=ActorCritic", "cannot read prompts"),
        ("--model.agent.model=./prompts.txt", "cannot load"),
        ("--model.minibatch_size=6", "multiple of 4"),
        ("--data.reward=helpers.rows", "arguments prompt and response"),
        ("--data.prompts=missing.txt", "no file of prompts"),
    ],
)
def test_a_bad_setting_is_refused(command, flag, message, capsys):
    assert cli(*command, flag, "--run_dir=run") == 2
    assert message in capsys.readouterr().err


def test_several_rewards_from_a_config_are_logged_and_evaluated_apart(command, capsys):
    functions = {"good": "tiny_language.goodness", "brief": "tiny_language.brevity"}
    reward = {"rewards": functions, "weights": {"good": 4, "brief": 0}}
    flags = ["--data.reward=" + json.dumps({"class_path": "WeightedRewards", "init_args": reward})]
    flags += ['--model.agent.stop=["bad", "\\n"]', "--data.total_steps=1", "--run_dir=run"]
    assert cli(*command, *flags) == 0
    (row,) = rows("run")
    assert float(row["episode/return"]) == pytest.approx(4 * float(row["reward/good"]))
    assert float(row["reward/brief"]) < 0 < float(row["declined/brief"])
    assert "Sample responses" in Path("run/report.html").read_text()
    assert load_policy("run").agent.policy.stop == ["bad", "\n"]

    def evaluate(*more):
        capsys.readouterr()
        assert cli("evaluate", "run", "--episodes=3", "--pass_at=6", *more) == 0
        return capsys.readouterr().out

    found = json.loads(evaluate("--json"))
    passed = torch.tensor(found["returns"]).view(3, 6) >= 1
    assert found["pass@1"] == pytest.approx(float(passed.float().mean()))
    assert found["pass@1"] < found["pass@2"] < found["pass@4"] <= found["pass@6"]
    assert found["pass@6"] == pytest.approx(float(passed.any(1).float().mean()))
    assert found["rewards"]["good"] == pytest.approx(found["mean_return"] / 4)
    assert found["declined"] == {"good": 0, "brief": pytest.approx(1 / 3)}
    text = evaluate("--pass_reward=brief", "--pass_score=-4")
    assert "pass@1: 100.0%" in text and "(33% declined)" in text and "% cut off" in text
    assert cli("evaluate", "run", "--pass_at=2", "--pass_reward=best") == 2
    assert "['good', 'brief']" in capsys.readouterr().err
