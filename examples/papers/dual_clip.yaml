# ppo-lightning fit --config cartpole --config dual_clip.yaml
model:
  policy_loss: dual_clip.DualClipLoss
