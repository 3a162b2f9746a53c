"""Teaches a language model to avoid the letter e. From this folder it also works as a flag:

ppo-lightning fit --config sentiment --data.reward=custom_reward.without_e
"""

import sys

from lightning.pytorch import Trainer

from ppo_lightning import GAE, PPO, LanguageAgent, NormalizeScores, ReferenceKL, TokenRollouts


def without_e(prompt: str, response: str) -> float:
    """The share of words with no e. Saying nothing earns nothing."""
    words = response.lower().split()
    return sum("e" not in word for word in words) / max(len(words), 1)


if __name__ == "__main__":
    name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
    model = PPO(
        agent=LanguageAgent(name, lora_rank=16, shared=True),
        transforms=[NormalizeScores(), ReferenceKL(0.1)],
        estimator=GAE(gamma=1.0),
        update_epochs=1,
        minibatch_size=48,
    )
    data = TokenRollouts("prompts/openings.txt", without_e, rollout_steps=6, total_steps=5_000)
    Trainer(devices=1).fit(model, data)
    for sample in data.respond(model.agent, count=4, seed=0, sample=True):
        print(f"{sample['reward']:.2f}  {sample['prompt']}{sample['response']}")
