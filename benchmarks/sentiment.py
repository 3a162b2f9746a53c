"""How positive, fluent and varied a tuned model's text is, beside the model that it began as.

python benchmarks/sentiment.py RUN [RUN...]
"""

import argparse
import json
import math
from itertools import pairwise
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppo_lightning import ClassifierReward, LanguageAgent, TokenRollouts, load_policy

JUDGE = "openai-community/gpt2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLES, TOKENS = 64, 16


@torch.no_grad()
def perplexity(samples, judge, tokenizer):
    """Of the responses' tokens, given their prompts."""
    losses = []
    for sample in samples:
        prompt, response = (tokenizer.encode(sample[key]) for key in ("prompt", "response"))
        if response:
            logits = judge(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
            loss = torch.nn.functional.cross_entropy(
                logits, torch.tensor(response), reduction="none"
            )
            losses += loss.tolist()
    return math.exp(fmean(losses))


def distinct_bigrams(samples):
    bigrams = [pair for sample in samples for pair in pairwise(sample["response"].lower().split())]
    return len(set(bigrams)) / len(bigrams)


@torch.no_grad()
def measure(agent, data, judge, tokenizer, seed):
    collector = data.start(agent.eval(), seed)
    batch = agent.annotate(next(iter(collector)))
    samples = collector.samples
    return {
        "positive": fmean(sample["reward"] for sample in samples),
        "perplexity": perplexity(samples, judge, tokenizer),
        "distinct_bigrams": distinct_bigrams(samples),
        "kl": float((batch["old_log_prob"] - batch["reference_log_prob"]).sum(1).mean()),
    }, samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--draws", type=int, default=4, help="Sets of 64 samples to average over.")
    arguments = parser.parse_args()
    judge, tokenizer = (
        AutoModelForCausalLM.from_pretrained(JUDGE),
        AutoTokenizer.from_pretrained(JUDGE),
    )
    data = TokenRollouts(
        "prompts/openings_held_out.txt",
        ClassifierReward(CLASSIFIER, "positive"),
        num_envs=SAMPLES,
        rollout_steps=TOKENS,
    )
    for run in [None, *arguments.runs]:
        if run is None:
            agent = LanguageAgent()
            agent.build(data.spaces, critic=False)
        else:
            agent = load_policy(run).agent
        draws = [measure(agent, data, judge, tokenizer, seed) for seed in range(arguments.draws)]
        means = {key: round(fmean(d[key] for d, _ in draws), 3) for key in draws[0][0]}
        first = [sample["prompt"] + sample["response"] for sample in draws[0][1][:4]]
        print(json.dumps({"run": run or "untrained", **means, "first_samples": first}), flush=True)


if __name__ == "__main__":
    main()
