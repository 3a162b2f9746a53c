"""Training from Python with Lightning's own Trainer, then playing the saved policy."""

import time

import gymnasium as gym
from lightning.pytorch import Trainer, seed_everything

from ppo_lightning import GAE, PPO, GymRollouts, load_policy, run_folder

if __name__ == "__main__":
    seed_everything(0)
    folder = f"runs/plain-{time.strftime('%Y%m%d-%H%M%S')}"
    model = PPO(estimator=GAE(gamma=0.98, gae_lambda=0.8))
    trainer = Trainer(devices=1, **run_folder(folder))
    trainer.fit(model, GymRollouts("CartPole-v1", total_steps=5_000))

    policy, env = load_policy(folder), gym.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    total, done = 0.0, False
    while not done:
        observation, reward, terminated, truncated, _ = env.step(policy.predict(observation))
        total, done = total + float(reward), terminated or truncated
    print(f"return {total:.0f}")
