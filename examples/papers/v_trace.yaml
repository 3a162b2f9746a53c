# ppo-lightning fit --config cartpole --config v_trace.yaml
model:
  estimator:
    class_path: v_trace.VTrace
    init_args: {gamma: 0.98, gae_lambda: 0.8}
  recompute_advantages: true
