"""A curriculum: CartPole's motor gets weaker whenever the policy does well. It survives a resume.

ppo-lightning fit --config cartpole --trainer.callbacks+=curriculum.WeakerMotor
"""

from lightning.pytorch import Callback, Trainer

from ppo_lightning import PPO, GymRollouts


class WeakerMotor(Callback):
    def __init__(self, good_return: float = 30):
        self.good_return = good_return
        self.force = 10.0

    def on_train_epoch_start(self, trainer, pl_module):
        trainer.datamodule.set_attr("force_mag", self.force)

    def on_train_batch_end(self, trainer, pl_module, *_):
        pl_module.record({"curriculum/force": self.force})
        if pl_module.metrics.get("episode/return", 0) > self.good_return:
            self.force = max(2.0, 0.95 * self.force)

    def state_dict(self):
        return {"force": self.force}

    def load_state_dict(self, state_dict):
        self.force = state_dict["force"]


if __name__ == "__main__":
    model, data = PPO(), GymRollouts("CartPole-v1", total_steps=5_000)
    trainer = Trainer(devices=1, logger=False, enable_checkpointing=False, callbacks=WeakerMotor())
    trainer.fit(model, data)
