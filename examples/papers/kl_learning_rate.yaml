# ppo-lightning fit --config pendulum --config kl_learning_rate.yaml
model:
  schedules:
    learning_rate: kl_learning_rate.FollowKL
