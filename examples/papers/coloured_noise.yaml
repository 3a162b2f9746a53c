# ppo-lightning fit --config pendulum --config coloured_noise.yaml
model:
  agent: coloured_noise.ColouredAgent
