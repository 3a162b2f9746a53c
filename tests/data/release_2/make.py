"""Made the files in this folder. Run it here, with commit f52f36c and its tests/ on PYTHONPATH."""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from helpers import cli, rows
from lightning.pytorch import Trainer, seed_everything
from tiny_language import save_model

from ppo_lightning import PPO, GymRollouts, run_folder
from ppo_lightning.workflows.evaluate import evaluate

# With Adam's usual eps, another CPU's rounding could decide the sign of a step.
COMMON = """
    --seed_everything=1 --report=false --data.num_envs=2 --data.rollout_steps=16
    --data.total_steps=128 --model.update_epochs=2 --model.minibatch_size=16
    --model.learning_rate=0.01 --model.optimizer.eps=0.001
"""
NARROW = "--model.agent.hidden_sizes=[4]"
TOLL = [NARROW, "--data.env_id=second_parts:StoredToll-v0"]
GAME = [NARROW, "--data=PettingZooRollouts"]
TOKENS = """
data:
  class_path: TokenRollouts
  init_args: {prompts: prompts.txt, reward: second_parts.goodness}
"""
RUNS = {
    "streams": [
        *TOLL,
        "--data.signals=[cost]",
        "--model.streams={cost: {class_path: Constraint, init_args: {limit: 1}}}",
        "--model.transforms=[ScaleRewards, {class_path: RND, init_args: {features: 4}}]",
        "--model.agent.value_head=NormalizedValue",
    ],
    "attention": [
        *TOLL,
        "--model.agent.memory={class_path: Attention, init_args: {window: 3}}",
        "--model.agent.continuous_head=coloured",
    ],
    "imitation": [
        *TOLL,
        "--model.transforms=[{class_path: Cloning, init_args: {source: shown.npz, "
        "pretrain_steps: 2}}, {class_path: Distillation, init_args: {teacher: teacher.ckpt}}]",
    ],
    "tensor": [NARROW, "--data.env_id=ppo_lightning.envs.Pendulum", "--data.backend=tensor"],
    "vector": [*TOLL, "--data.backend=vector"],
    "attribute": [*TOLL, "--model.transforms=[second_parts.Fading]"],
    "self_play": [
        *GAME,
        "--data.env_id=pettingzoo.classic.tictactoe_v3",
        "--data.opponents=SelfPlay",
        "--model.agent.encoders={observation: Flatten}",
    ],
    "teams": [
        *GAME,
        "--data.env_id=mpe2.simple_tag_v4",
        "--data.teams={hunters: 'adversary_*', prey: [agent_0]}",
        "--model.transforms=[ScaleRewards]",
    ],
    "grpo": [
        "--config=tokens.yaml",
        "--model.agent={class_path: LanguageAgent, init_args: {model: tiny, lora_rank: 2}}",
        "--config=grpo",
    ],
}
LAST = {
    "self_play": ["--data.total_steps=200"],
    "teams": ["--data.total_steps=512"],
    "grpo": ["--data.num_envs=8", "--data.rollout_steps=4", "--data.total_steps=96"],
}


def store(name):
    """A run stopped halfway, how it then acted, and how it ends if it is never stopped."""
    flags = [*RUNS[name], *COMMON.split(), *LAST.get(name, ())]
    assert cli("fit", *flags, f"--run_dir={name}", "--trainer.max_epochs=2") == 0
    assert cli("fit", *flags, "--run_dir=whole") == 0
    expected = {
        "evaluated": evaluate(name, episodes=2, sample=True)["returns"],
        "rows": rows("whole"),
    }
    Path(name, "expected.json").write_text(json.dumps(expected, indent=1))
    torch.save(torch.load("whole/checkpoints/last.ckpt")["state_dict"], f"{name}/final_weights.pt")
    shutil.rmtree("whole")


def store_sources():
    assert cli("fit", *TOLL, *COMMON.split(), "--run_dir=teacher") == 0
    assert cli("evaluate", "teacher", "--episodes=4", "--record=shown.npz") == 0
    Path("teacher/checkpoints/best.ckpt").rename("teacher.ckpt")
    shutil.rmtree("teacher")


def store_defaults():
    """A script that says only ``PPO()``, stopped halfway and run whole."""
    for folder, epochs in (("defaults", 2), ("whole", 4)):
        seed_everything(1)
        data = GymRollouts("Pendulum-v1", num_envs=2, rollout_steps=16, total_steps=128)
        Trainer(max_epochs=epochs, **run_folder(folder, report=False)).fit(PPO(), data)
    Path("defaults/expected.json").write_text(json.dumps({"rows": rows("whole")}, indent=1))
    shutil.rmtree("whole")


if __name__ == "__main__":
    os.environ["WANDB_MODE"] = "disabled"
    sys.path.insert(0, str(Path.cwd()))
    save_model()
    Path("tokens.yaml").write_text(TOKENS)
    store_sources()
    for name in RUNS:
        store(name)
    store_defaults()
    for path in [*Path().rglob("wandb"), *Path().rglob(".lock"), Path("tokens.yaml")]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
