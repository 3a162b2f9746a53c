"""Coloured action noise (Hollenstein et al., arXiv 2312.11091).

Each step's noise is still Gaussian, but it drifts over a rollout instead of jittering.
"""

import torch

from ppo_lightning import ActorCritic, Gaussian


class ColouredGaussian(Gaussian):
    exponent = 0.5  # the noise's power falls as frequency**-exponent

    def rollout_noise(self, num_envs, steps, generator):
        white = super().rollout_noise(num_envs, steps, generator)
        frequency = torch.fft.fftfreq(steps, device=white.device).abs().clamp(min=1 / steps)
        gain = frequency[:, None, None] ** (-self.exponent / 2)
        shaped = torch.fft.fft(white, dim=0) * gain / gain.square().mean().sqrt()
        return torch.fft.ifft(shaped, dim=0).real


class ColouredAgent(ActorCritic):
    def make_head(self, entry):
        return ColouredGaussian(entry, self.initial_log_std, self.rescale_actions)
