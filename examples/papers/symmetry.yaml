# ppo-lightning fit --config pendulum --config symmetry.yaml
model:
  transforms+: [symmetry.Symmetry]
