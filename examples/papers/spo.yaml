# ppo-lightning fit --config cartpole --config spo.yaml
model:
  policy_loss: spo.SPOLoss
