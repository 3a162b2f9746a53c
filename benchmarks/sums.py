"""Greedy accuracy on the held-out sums: of the untuned model, and of runs of the sums config.

python benchmarks/sums.py RUN [RUN...]

The untuned model is also tried with its answer begun for it, as in "3 + 4 =". What it scores
then, it knew already; tuning up to there has taught it only the answer's format.
"""

import argparse
import re
from statistics import fmean

from ppo_lightning import LanguageAgent, TokenRollouts, load_policy
from ppo_lightning.language.answers import last_number
from ppo_lightning.language.prompts import read_prompts
from ppo_lightning.language.tokens import pad_left

MODEL, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", "prompts/sums_held_out.csv"
LIMIT, AT_ONCE = 16, 64
PROMPTS = read_prompts(HELD_OUT)
DATA = TokenRollouts(HELD_OUT, last_number, num_envs=AT_ONCE, rollout_steps=LIMIT)


def accuracy(agent: LanguageAgent) -> float:
    return fmean(DATA.evaluate(agent.eval(), len(PROMPTS), seed=0))


def accuracy_once_begun(agent: LanguageAgent) -> float:
    """The first number that it then writes is its answer."""
    model, texts = agent.policy, []
    for prompt in PROMPTS:
        begun = re.search(r"\d+ \+ \d+", prompt.text)[0] + " ="
        texts.append(model.encode(prompt, LIMIT) + model.tokenizer.encode(begun))
    responses, _ = model.generate(pad_left(texts), 4, None)
    said = [
        re.findall(r"\d+", model.decode(*pair))
        for pair in zip(texts, responses.tolist(), strict=True)
    ]
    return fmean(first[:1] == [p.columns["answer"]] for first, p in zip(said, PROMPTS, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*")
    arguments = parser.parse_args()
    untuned = LanguageAgent(MODEL)
    untuned.build(DATA.spaces, critic=False)
    print(f"untuned: {accuracy(untuned):.1%} of {len(PROMPTS)}", flush=True)
    print(f"untuned, with its answer begun: {accuracy_once_begun(untuned):.1%}", flush=True)
    for run in arguments.runs:
        print(f"{run}: {accuracy(load_policy(run).agent):.1%}", flush=True)


if __name__ == "__main__":
    main()
