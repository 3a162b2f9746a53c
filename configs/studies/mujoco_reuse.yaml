# mujoco_reuse on five tasks. It was tuned on other seeds than these.
base: [mujoco_basic, mujoco_reuse]
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Humanoid-v5]
seeds: [13, 14, 15]
variants:
  mujoco_reuse: {}
