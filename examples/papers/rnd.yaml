# ppo-lightning fit --config cartpole --config rnd.yaml
model:
  transforms: [rnd.SmallRND]
  streams:
    novelty:
      class_path: Stream
      init_args: {weight: 0.5, transforms: [ScaleRewards], episodic: false}
