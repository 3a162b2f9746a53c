# ppo-lightning study lagrangian_study.yaml
base: [mujoco_basic, lagrangian.yaml]
envs: [HalfCheetah-v5]
seeds: [0, 1, 2]
variants:
  constrained: {}
  plain:
    data: {total_steps: 2_000_000}
    model: {streams: null}
