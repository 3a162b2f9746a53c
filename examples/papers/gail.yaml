# ppo-lightning fit --config gail.yaml
# First record an expert: ppo-lightning evaluate RUN --episodes 10 --record expert.npz
data:
  env_id: Pendulum-v1
model:
  transforms:
    - {class_path: gail.GAIL, init_args: {source: expert.npz}}
