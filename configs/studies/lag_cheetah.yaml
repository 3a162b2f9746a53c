# Whether HalfCheetah is learned as well from rollouts that are one update old.
base: mujoco_basic
seeds: [0, 1, 2]
variants:
  no lag: {data: {num_envs: 8, total_steps: 400_000}, ray: {num_workers: 2, max_lag: 0}}
  lag 1: {data: {num_envs: 8, total_steps: 400_000}, ray: {num_workers: 2, max_lag: 1}}
