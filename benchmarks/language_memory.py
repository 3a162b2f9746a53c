"""Peak memory of one forward and backward pass of a language model over long responses.

python benchmarks/language_memory.py

SmolLM2-135M-Instruct with LoRA scores 4 random responses of 256 tokens, each to a prompt of 32.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from timing import timed

VARIANTS = ("whole logits", "logits in pieces", "and checkpointing")


def score(variant: str) -> None:
    import torch

    from ppo_lightning import LanguageAgent
    from ppo_lightning.language.tokens import TOKEN_SPACES

    agent = LanguageAgent(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        lora_rank=16,
        gradient_checkpointing=variant == "and checkpointing",
    )
    agent.build(TOKEN_SPACES, critic=False)
    agent.policy.scores_in_chunks = variant != "whole logits"
    prompts, responses = torch.randint(agent.policy.vocabulary, (4, 288)).split([32, 256], 1)
    agent.eval().policy.score(prompts, responses)[0].sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", choices=VARIANTS, help=argparse.SUPPRESS)
    if variant := parser.parse_args().child:
        score(variant)
        return
    for variant in VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            run = timed([sys.executable, __file__, "--child", variant], Path(folder))
        print(f"{variant}: {run.peak_mb:,} MB, {run.seconds:.0f} s with loading", flush=True)


if __name__ == "__main__":
    main()
