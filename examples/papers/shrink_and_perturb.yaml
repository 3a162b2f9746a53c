# ppo-lightning fit --config cartpole --config shrink_and_perturb.yaml
trainer:
  callbacks: [shrink_and_perturb.ShrinkAndPerturb]
