# What a longer horizon is worth to Swimmer.
base: mujoco_basic
envs: [Swimmer-v5]
seeds: [4, 5, 6]
variants:
  swimmer:
    base: [mujoco_basic, swimmer]
  mujoco_basic: {}
