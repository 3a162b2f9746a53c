# Three objectives of studies/objectives, each without one thing that mujoco_paper does and the
# PPO paper does not mention. Run it from this folder.
base: mujoco_paper
envs: [HalfCheetah-v5, InvertedDoublePendulum-v5, Swimmer-v5]
seeds: [0]
variants:
  clip without reward scaling:
    model: &unscaled {transforms: []}
  beta 3 without reward scaling:
    model: {<<: *unscaled, policy_loss: &beta {class_path: FixedKLLoss, init_args: {beta: 3}}}
  none without reward scaling:
    model: {<<: *unscaled, policy_loss: UnclippedLoss}

  clip without gradient clipping:
    model: &unclipped {max_grad_norm: null}
  beta 3 without gradient clipping:
    model: {<<: *unclipped, policy_loss: *beta}
  none without gradient clipping:
    model: {<<: *unclipped, policy_loss: UnclippedLoss}

  clip without observation normalising:
    model: &raw {agent: {normalize_observations: false}}
  beta 3 without observation normalising:
    model: {<<: *raw, policy_loss: *beta}
  none without observation normalising:
    model: {<<: *raw, policy_loss: UnclippedLoss}

  clip without action clipping:
    data: &unbounded {wrappers: [unbounded.UnboundedActions]}
  beta 3 without action clipping:
    data: *unbounded
    model: {policy_loss: *beta}
  none without action clipping:
    data: *unbounded
    model: {policy_loss: UnclippedLoss}
