# ppo-lightning fit --config ppg.yaml
data:
  env_id: Pendulum-v1
model:
  class_path: ppg.PPG
  init_args: {every: 8}
