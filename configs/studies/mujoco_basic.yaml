# mujoco_basic on five tasks.
base: mujoco_basic
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Humanoid-v5]
seeds: [4, 5, 6]
variants:
  mujoco_basic: {}
