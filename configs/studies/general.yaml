# The general config on seven tasks. LunarLander needs the box2d extra.
base: general
envs:
  - CartPole-v1
  - Acrobot-v1
  - Pendulum-v1
  - MountainCar-v0
  - MountainCarContinuous-v0
  - LunarLander-v3
  - CliffWalking-v1
seeds: [0, 1, 2]
variants:
  general: {}
