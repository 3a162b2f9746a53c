# ppo-lightning fit --config geppo.yaml
data:
  env_id: Pendulum-v1
model:
  class_path: geppo.GePPO
  init_args:
    rollouts: 4
    estimator: geppo.LaggedGAE
    policy_loss: geppo.LaggedClipLoss
