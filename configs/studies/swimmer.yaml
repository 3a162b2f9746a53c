# What a longer horizon is worth to Swimmer.
base: mujoco
envs: [Swimmer-v5]
seeds: [7, 8, 9]
variants:
  swimmer:
    base: [mujoco, swimmer]
  mujoco: {}
