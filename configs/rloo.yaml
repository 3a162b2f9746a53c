# RLOO (arXiv 2402.14740): the baseline is the others' mean, and a response has one ratio.
# Lay it over a language config: --config sums --config rloo
data:
  responses_per_prompt: 8
  drop_equal_groups: false
model:
  transforms: []
  estimator:
    class_path: GroupBaseline
    init_args: {standardize: false, leave_one_out: true}
  policy_loss:
    class_path: SequenceClipLoss
    init_args: {epsilon: 0.2, epsilon_high: null, per_token: false}
  extra_objectives: null
  value_loss: null
  entropy: null
  normalize_advantages: false
  critic_warmup_steps: 0
