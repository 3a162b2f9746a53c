# The general config on seven tasks, and seeds that it was not tuned on.
# LunarLander needs the box2d extra.
base: general
envs:
  - CartPole-v1
  - Acrobot-v1
  - Pendulum-v1
  - MountainCar-v0
  - MountainCarContinuous-v0
  - LunarLander-v3
  - CliffWalking-v1
seeds: [6, 7, 8]
variants:
  general:
    model: {compile: true}  # which pays when runs share the compiled code
