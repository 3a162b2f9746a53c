"""Made the files in this folder. Run it here, with commit 8da1df7 and tests/ on PYTHONPATH."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import gymnasium as gym
import torch
from helpers import cli, rows
from tiny_language import save_model

from ppo_lightning import load_policy

# With Adam's usual eps, another CPU's rounding could decide the sign of a step.
COMMON = """
    --seed_everything=1 --report=false --data.num_envs=2 --data.rollout_steps=16
    --data.total_steps=128 --model.update_epochs=2 --model.minibatch_size=16
    --model.learning_rate=0.01 --model.optimizer.eps=0.001
"""
NARROW = "--model.agent.hidden_sizes=[4]"
CNN = "{class_path: CNN, init_args: {features: 4, layers: [[1, 8, 8]]}}"
TOKENS = "{prompts: prompts.txt, reward: stored_parts.goodness}"
RUNS = {
    "plain": [
        NARROW,
        "--data.env_id=Pendulum-v1",
        "--data.env_kwargs={max_episode_steps: 25}",
        "--model.transforms=[ScaleRewards]",
        "--model.estimator.gamma=0.5",
        "--model.policy_loss=AdaptiveKLLoss",
        "--model.schedules={learning_rate: Linear, value_loss/weight: Cosine}",
        "--eval_every=64",
        "--eval_episodes=2",
    ],
    "nested_recurrent": [
        NARROW,
        "--data.env_id=stored_parts:StoredRooms-v0",
        "--model.agent.memory=lstm",
        "--model.agent.memory_size=4",
    ],
    "masked_workers": [
        NARROW,
        "--data.env_id=stored_parts:StoredDoors-v0",
        "--data.backend=async",
        "--data.num_workers=2",
    ],
    "mujoco": [NARROW, "--data.env_id=Hopper-v5"],
    "pictures": ["--config=atari", f"--model.agent.encoders={{observation: {CNN}}}"],
    "trpo": ["--config=trpo", NARROW, "--model.cg_iterations=2"],
    "users_parts": [
        "--model=stored_parts.Doubled",
        "--model.agent=stored_parts.TwoLayers",
        "--model.agent.scale=2",
        "--model.extra_objectives={drift: stored_parts.Drift}",
    ],
    "language": [
        f"--data={{class_path: TokenRollouts, init_args: {TOKENS}}}",
        "--model.agent={class_path: LanguageAgent, init_args: {model: tiny, lora_rank: 2}}",
        "--model.transforms=[NormalizeScores, ReferenceKL]",
    ],
}
LAST = {"language": ["--data.num_envs=8", "--data.rollout_steps=4", "--data.total_steps=96"]}
STUDY = """\
seeds: [0, 1]
variants:
  small:
    data: {num_envs: 2, rollout_steps: 16, total_steps: 128}
    model: {agent: {hidden_sizes: [4]}, update_epochs: 2, minibatch_size: 16}
"""


def store(name):
    """A run stopped halfway, how it then acted, and how it ends if it is never stopped."""
    flags = [*RUNS[name], *COMMON.split(), *LAST.get(name, ())]
    assert cli("fit", *flags, f"--run_dir={name}", "--trainer.max_epochs=2") == 0
    assert cli("fit", *flags, "--run_dir=whole") == 0
    evaluate = importlib.import_module("ppo_lightning.workflows.evaluate").evaluate
    short = {} if name == "language" else {"env_kwargs": {"max_episode_steps": 200}}
    expected = {
        "evaluated": evaluate(name, episodes=2, sample=True, **short)["returns"],
        "rows": rows("whole"),
    }
    Path(name, "expected.json").write_text(json.dumps(expected, indent=1))
    torch.save(torch.load("whole/checkpoints/last.ckpt")["state_dict"], f"{name}/final_weights.pt")
    shutil.rmtree("whole")


def store_python_run():
    from lightning.pytorch import Trainer, seed_everything

    from ppo_lightning import GAE, PPO, ActorCritic, GymRollouts, run_folder

    seed_everything(1)
    model = PPO(agent=ActorCritic(hidden_sizes=[4]), estimator=GAE(0.5), minibatch_size=16)
    data = GymRollouts("Pendulum-v1", num_envs=2, rollout_steps=16, total_steps=128)
    Trainer(max_epochs=2, **run_folder("from_python", report=False)).fit(model, data)
    observation = gym.make("Pendulum-v1").reset(seed=0)[0]
    action = load_policy("from_python").predict(observation)
    expected = {"observation": observation.tolist(), "action": action.tolist()}
    Path("from_python/expected.json").write_text(json.dumps(expected))


def store_study():
    """One run has finished, and the other was stopped halfway."""
    Path("study").mkdir()
    Path("study/study.yaml").write_text(STUDY)
    assert cli("study", "study/study.yaml", "--run_dir=study") == 0
    (run,) = Path("study").glob("runs/*/*/seed-1")
    Path("study/expected.json").write_text(json.dumps({"rows": rows(run)}, indent=1))
    job = json.loads((run / "job.json").read_text())
    shutil.rmtree(run / "checkpoints")
    again = [f"--config={run}/settings.yaml", f"--run_dir={run}", "--resume=auto"]
    assert cli("fit", *again, "--trainer.max_epochs=2") == 0
    (run / "job.json").write_text(json.dumps(job | {"status": "interrupted"}))
    for path in [Path("study/report.html"), *Path("study").rglob("log.txt")]:
        path.unlink()


if __name__ == "__main__":
    os.environ["WANDB_MODE"] = "disabled"
    sys.path.insert(0, str(Path.cwd()))
    save_model()
    for name in RUNS:
        store(name)
    store_python_run()
    store_study()
    for path in [*Path().rglob("wandb"), *Path().rglob(".lock"), *Path().rglob("MUJOCO_LOG.TXT")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
