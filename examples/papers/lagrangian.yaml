# ppo-lightning fit --config mujoco_basic --config lagrangian.yaml
data:
  wrappers: [lagrangian.SpeedLimit]
  signals: [cost]
  total_steps: 3_000_000
model:
  streams:
    cost: {class_path: Constraint, init_args: {limit: 25}}
