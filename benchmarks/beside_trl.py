"""Generated tokens a second and peak memory of GRPO, beside TRL's GRPOTrainer, on one core.

python benchmarks/beside_trl.py    # needs trl

Both tune every weight of one model in float32 with Adam, on the prompts of the sums config: 4
prompts and 8 responses of at most 16 tokens to a step, with no KL. The learning rate is so low that
both go on sampling the untuned model. The first step is not timed.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
import time
from pathlib import Path

from timing import HERE, timed, write_rows

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RESPONSES, GROUP, LIMIT, RATE = 32, 8, 16, 1e-8
VARIANTS = {
    "ppo_lightning": ("ours", False),
    "TRL": ("trl", False),
    "ppo_lightning, checkpointing": ("ours", True),
    "TRL, checkpointing": ("trl", True),
}


def read_prompts() -> list[dict[str, str]]:
    with (HERE.parent / "configs/prompts/sums.csv").open() as file:
        return list(csv.DictReader(file))


def train_ours(steps: int, checkpointing: bool) -> list[tuple[float, int]]:
    from lightning.pytorch import Trainer, seed_everything
    from lightning.pytorch.callbacks import LambdaCallback

    from ppo_lightning import PPO, ClipLoss, GroupBaseline, LanguageAgent, TokenRollouts

    seed_everything(0)
    model = PPO(
        agent=LanguageAgent(MODEL, gradient_checkpointing=checkpointing),
        estimator=GroupBaseline(),
        policy_loss=ClipLoss(average_over="responses"),
        value_loss=None,
        entropy=None,
        normalize_advantages=False,
        learning_rate=RATE,
        update_epochs=1,
        minibatch_size=RESPONSES * LIMIT,
        max_grad_norm=1.0,
    )
    data = TokenRollouts(
        read_prompts(),
        lambda prompt, response, answer: float(answer in response),
        num_envs=RESPONSES,
        rollout_steps=LIMIT,
        responses_per_prompt=GROUP,
    )
    marks = []
    mark = LambdaCallback(
        on_train_epoch_end=lambda *_: marks.append((time.time(), model.env_steps))
    )
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    Trainer(accelerator="cpu", max_epochs=steps, callbacks=[mark], **quiet).fit(model, data)
    return marks


def train_trl(steps: int, checkpointing: bool) -> list[tuple[float, int]]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    marks, lengths = [], []

    def reward(completions, completion_ids, answer, **_):
        lengths.extend(map(len, completion_ids))
        pairs = zip(completions, answer, strict=True)
        return [float(right in said[0]["content"]) for said, right in pairs]

    class Mark(TrainerCallback):
        def on_step_end(self, *_, **__):
            marks.append((time.time(), sum(lengths)))

    settings = GRPOConfig(
        "trained",
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=RESPONSES,
        num_generations=GROUP,
        max_completion_length=LIMIT,
        loss_type="grpo",
        learning_rate=RATE,
        max_steps=steps,
        gradient_checkpointing=checkpointing,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    rows = [
        row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in read_prompts()
    ]
    table = Dataset.from_list(rows)
    GRPOTrainer(MODEL, reward, settings, train_dataset=table, callbacks=[Mark()]).train()
    return marks


def measure(variant: str, steps: int) -> dict:
    path = f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}"  # where trl may lie
    command = [
        "env",
        path,
        "HF_HUB_DISABLE_TELEMETRY=1",
        sys.executable,
        __file__,
        f"--steps={steps}",
        "--child",
        variant,
    ]
    with tempfile.TemporaryDirectory() as folder:
        run = timed(command, Path(folder))
        (began, before), *_, (ended, after) = json.loads(Path(folder, "marks.json").read_text())
    return {
        "variant": variant,
        "tokens": after - before,
        "seconds": round(ended - began, 1),
        "tokens_per_second": round((after - before) / (ended - began), 1),
        "peak_mb": run.peak_mb,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="Steps to time, after the first.")
    parser.add_argument("--output", type=Path, default=HERE / "results/beside_trl.csv")
    parser.add_argument("--child", choices=VARIANTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        library, checkpointing = VARIANTS[arguments.child]
        train = train_ours if library == "ours" else train_trl
        Path("marks.json").write_text(json.dumps(train(arguments.steps + 1, checkpointing)))
        return
    rows = []
    for variant in VARIANTS:
        rows.append(measure(variant, arguments.steps))
        print(rows[-1], flush=True)
    write_rows(arguments.output, rows)


if __name__ == "__main__":
    main()
