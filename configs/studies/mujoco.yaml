# The mujoco config on five tasks. It was tuned on seeds from 100 up, and never on these.
base: mujoco
envs: [HalfCheetah-v5, Hopper-v5, Walker2d-v5, Ant-v5, Humanoid-v5]
seeds: [16, 17, 18]
variants:
  mujoco: {}
