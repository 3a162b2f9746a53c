"""A language model as the actor, another as the critic, and a frozen one as the reference."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal

import torch
from lightning.pytorch.utilities import rank_zero_info
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.acting import Decision
from ppo_lightning.agents.base import Agent
from ppo_lightning.agents.passes import in_micro_batches
from ppo_lightning.errors import SettingError, require_positive, require_range
from ppo_lightning.language import agreement, pretrained, sharding, trunk, weights
from ppo_lightning.language.adapters import Adapters, Lora, Source, source_of
from ppo_lightning.language.chat import Chat
from ppo_lightning.language.demonstrations import RecordedResponses
from ppo_lightning.language.frozen import leave_frozen_weights_out
from ppo_lightning.language.reference import may_read_reference
from ppo_lightning.language.start import Start
from ppo_lightning.language.teacher import TokenTeacher, model_of_run
from ppo_lightning.language.text_model import TextModel
from ppo_lightning.language.tokens import (
    PADDING,
    TOKEN_SPACES,
    at_steps,
    per_step,
    prompts_and_responses,
    texts_of,
    with_next_step,
)
from ppo_lightning.runtime import shards
from ppo_lightning.runtime.recorded import arguments_of
from ppo_lightning.spaces import Spaces
from ppo_lightning.streams import Stream


class LanguageAgent(Agent):
    """Any Hugging Face causal model, for ``TokenRollouts`` and ``DialogueRollouts``.

    Args:
        model: Its name on the Hugging Face Hub, or a folder. A LoRA adapter is trained further.
        critic_model: The critic's own model, with the same vocabulary. By default, ``model``.
        shared: Put the value head on the actor's trunk, in place of a second model.
        reference: Offer the model that the run began with to components that read it, as
            ``ReferenceKL`` does. With LoRA it costs next to no memory.
        lora_rank: Train LoRA adapters of this rank, and freeze the rest. None trains everything.
        lora_alpha: Adapters are scaled by ``lora_alpha / lora_rank``. By default, by 1.
        lora_targets: The layers that get adapters. By default, every linear one but the output.
        frozen_dtype: How frozen weights are held. ``bfloat16`` halves their memory.
        temperature: Divides the logits, in sampling and scoring alike.
        chat_template: Apply the model's chat template to prompts, if it has one. Or the path of a
            Jinja file, which takes its place.
        responses_per_pass: Responses that go through a network at once outside the update.
        stop: A response also ends with the token that completes one of these strings.
        gradient_checkpointing: Work out each layer again in the backward pass, to save memory.
    """

    sequence_length = None
    compile_obstacle = "a language model's shapes follow its texts"
    sharding_obstacle = None

    def annotate(self, batch: TensorDict) -> TensorDict:
        """``old_log_prob`` is there already: the collector kept it as each token was drawn."""
        self._frozen.follow_thawing(self)  # a hook may have thawed a weight since ``serve``
        if self.keeps_reference and self._reference_is_read:
            batch["reference_log_prob"] = self._reference_log_prob(batch)
        if self.value_head is not None:
            batch["old_value"], batch["next_value"] = self.values(batch)
        return batch

    def values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        value = self._in_passes(self._value, with_next_step(batch), self._critic_sharding)
        return torch.where(batch["action"] != PADDING, value[:, :-1], 0), value[:, 1:]

    def features_for_values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        def read(rows: TensorDict) -> Tensor:
            return at_steps(self._critic_features(rows).float(), rows)

        features = self._in_passes(read, with_next_step(batch), self._critic_sharding)
        return features[:, :-1], features[:, 1:]

    def score(self, batch: TensorDict) -> TensorDict:
        valued = self.value_head is not None and "old_value" in batch.keys()
        log_prob, entropy, features = self.policy.score(*texts_of(batch))
        batch["log_prob"], batch["entropy"] = per_step(log_prob, batch), per_step(entropy, batch)
        log_ratio = torch.where(batch["valid"], batch["log_prob"] - batch["old_log_prob"], 0)
        batch["kl"] = log_ratio.expm1() - log_ratio
        if valued:
            features = self._critic_features(batch, features)
            batch["value"] = self._read_value(features, batch)
            if self._serves_streams:
                batch["critic_features"] = at_steps(features.float(), batch)
        return batch

    def score_policy(self, batch: TensorDict) -> TensorDict:
        def score(rows: TensorDict) -> Tensor:
            scored = self.score(rows.exclude("old_value"))
            return torch.stack([scored["log_prob"], scored["kl"], scored["entropy"]], -1)

        scores = self._in_passes(score, batch, self.policy.sharding)
        batch["log_prob"], batch["kl"], batch["entropy"] = scores.unbind(-1)
        return batch

    @contextmanager
    def in_rollout(
        self, num_envs: int, steps: int, generator: torch.Generator | None
    ) -> Iterator[None]:
        with self.policy.sharding.in_step():
            yield

    def act(
        self,
        observation: dict[str, Tensor],
        mask: Tensor | None,
        state: Tensor,
        generator: torch.Generator | None,
    ) -> Decision:
        """The next token after ``[B, P]`` tokens. Rollouts call ``generate`` once instead."""
        token, log_prob = self.policy.generate(observation["observation"], 1, generator)
        record = {"action": token[:, 0], "old_log_prob": log_prob[:, 0]}
        return Decision({"action": token[:, 0]}, dict(record), state)

    def __init__(
        self,
        model: str = "distilbert/distilgpt2",
        critic_model: str | None = None,
        shared: bool = False,
        reference: bool = True,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        lora_targets: list[str] | None = None,
        frozen_dtype: Literal["float32", "bfloat16"] = "float32",
        temperature: float = 1.0,
        chat_template: bool | str = True,
        responses_per_pass: int = 16,
        stop: list[str] | None = None,
        gradient_checkpointing: bool = False,
    ) -> None:
        super().__init__()
        require_positive("temperature", temperature)
        require_range("responses_per_pass", responses_per_pass, 1)
        for name, value in (("lora_rank", lora_rank), ("lora_alpha", lora_alpha)):
            if value is not None:
                require_positive(name, value)
        if lora_rank is None and (lora_alpha or lora_targets):
            raise SettingError("lora_alpha and lora_targets need lora_rank; set it too")
        if shared and critic_model:
            raise SettingError("shared=true has no second model; leave out critic_model")
        self.stop = [stop] if isinstance(stop, str) else list(stop or ())
        if not all(isinstance(each, str) and each for each in self.stop):
            raise SettingError(f"stop={stop!r} must be a list of strings, none of them empty")
        self.model_name = str(model)
        self.critic_name = str(critic_model or model)
        self.shared = shared
        self.keeps_reference = reference
        self.lora = Lora(lora_rank, lora_alpha, lora_targets) if lora_rank else None
        self.frozen_dtype = frozen_dtype
        self.temperature = temperature
        self.chat_template = chat_template
        self.responses_per_pass = responses_per_pass
        self.gradient_checkpointing = gradient_checkpointing
        self._reference_is_read, self._serves_streams = True, False
        self._digests: dict[str, str] = {}
        self._references: list[TextModel] = []  # in a list, so that it stays out of the state dict
        self._start = Start(self)
        self._mesh: Any = None

    def shard(self, mesh: Any) -> None:
        if self._mesh is not None:
            return
        pretrained.require_sharding_versions()
        self._mesh = mesh
        if self.built_for is not None:  # it has been loaded whole, as by load_from_checkpoint
            self._references.clear()
            network = self.policy.network
            sharding.Sharded(network, pretrained.trunk_of(network), mesh, self._adapter_weights)
            if self.critic is not None:
                sharding.Sharded(self.critic, self.critic, mesh, self._adapter_weights)

    def build(self, spaces: Spaces, *, critic: bool) -> None:
        if str(spaces) != str(TOKEN_SPACES):
            raise SettingError("LanguageAgent needs prompts; add --data=TokenRollouts")
        source = source_of(self.model_name)
        self.policy = self._text_model(source, self._dtype_for(source), self._mesh)
        self._adapter_weights: set[nn.Parameter] = set()
        self._digests = {"the tokenizer": self.policy.tokenizer_digest()}
        self._adapters = self._make_trainable(self.policy.network, source, "the")
        self._references = []
        self._start.note_loaded(self)
        self.critic, width = None, self.policy.width
        if critic and not self.shared:
            self.critic, width = self._critic_trunk()
        self.value_head = pretrained.FullPrecisionLinear(width, 1) if critic else None
        self.critic_feature_count = width if critic else None
        if self.value_head is not None:
            for parameter in self.value_head.parameters():
                nn.init.zeros_(parameter)
        self._frozen = leave_frozen_weights_out(self, ("policy.", "critic."), self.model_name)
        self._note_built(spaces, critic)

    def source_digests(self) -> dict[str, str]:
        return dict(self._digests)

    def serve(self, readers: Sequence[object]) -> None:
        for reader in readers:
            if getattr(reader, "needs_next_observations", False):
                raise SettingError(
                    f"{type(reader).__name__} reads the observation after each step, and there is "
                    "none after a token; leave it out, or pay for novelty in the reward function"
                )
        self._reference_is_read = any(map(may_read_reference, readers))
        self._serves_streams = any(isinstance(reader, Stream) for reader in readers)
        if self.built_for is not None:
            self._frozen.follow_thawing(self)

    def before_training(self, env_steps: int) -> None:
        if env_steps == 0 and self.keeps_reference and self._reference_is_read:
            self._start.keep_if_changed(self, self._frozen.first)

    def read_recordings(self, sources: Sequence[str]) -> RecordedResponses:
        assert self.built_for is not None
        return RecordedResponses(sources, Chat(self.policy, self.built_for[0].chat))

    def load_teacher(self, source: str) -> TokenTeacher:
        with torch.random.fork_rng(devices=[]):  # so that how often it is loaded changes nothing
            model = model_of_run(source)
            if model is None:
                named = source_of(source)
                model = self._text_model(named, self.frozen_dtype)
                if named.adapter:
                    Adapters(model.network, named.adapter, None)
        return TokenTeacher(model, self.policy, self.responses_per_pass)

    @torch.no_grad()
    def try_prompts(self, shortest: list[int], longest: list[int], steps: int) -> None:
        """Stop padding if the networks read it, and refuse a model that is still inconsistent."""
        policy = self.policy
        policy.require_one_scale(len(shortest), len(longest), steps)
        prompts, tried = agreement.trial_prompts(shortest, longest, steps)
        prompts = prompts.to(policy.network.device)
        trunks = [pretrained.trunk_of(policy.network), *filter(None, [self.critic])]

        def ignores_padding(layers: Any) -> bool:
            with sharding.sharding_of(layers).in_step():
                return agreement.ignores_padding(layers, prompts, tried)

        with torch.autocast(prompts.device.type, enabled=False), _in_eval_mode(self):
            if policy.pads and not all(ignores_padding(each) for each in trunks):
                policy.pads = False
                rank_zero_info(f"'{policy.name}' reads padding, so each length has its own pass.")
            if not policy.pads and self._mesh is not None:
                raise SettingError(
                    f"'{policy.name}' reads padding, so it cannot be sharded: the update would "
                    "need a pass for each length of prompt; use strategy=ddp"
                )
            with policy.sharding.in_step():
                agreement.require_agreement(policy, prompts, tried)

    @property
    def reference(self) -> TextModel | None:
        """Loaded when first asked for. None where the actor stands in, with its first weights."""
        if not self.keeps_reference or self._adapters or self._start.values:
            return None
        if not self._references:
            with torch.random.fork_rng(devices=[]):  # so that when it is loaded changes nothing
                loaded = self._text_model(Source(self.model_name), self.frozen_dtype, self._mesh)
            self._references.append(loaded.requires_grad_(False))
        self._references[0].pads = self.policy.pads
        return self._references[0].to(self.policy.network.device)

    def acting_copy(self) -> "LanguageAgent":
        """No process has a sharded model whole, so a worker loads its own by name."""
        return self if self._mesh is None else type(self)(**arguments_of(self))

    def acting_weights(self) -> dict[str, Any]:
        """Those of the actor that train: with LoRA, only its adapters. Shards are gathered."""
        own = {name: v for name, v in self.state_dict().items() if name.startswith("policy.")}
        return {name: shards.whole(each).cpu() for name, each in own.items()}

    def load_acting_weights(self, weights: dict[str, Any]) -> None:
        self.load_state_dict(weights, strict=False)

    def critic_parameters(self) -> Iterator[nn.Parameter]:
        for layer in (self.critic, self.value_head):
            yield from () if layer is None else layer.parameters()

    def gains_from_compiling(self) -> bool:
        return False

    def export(self, folder: Path) -> None:
        """Write the actor for ``from_pretrained``. Adapters are merged, and so train no more."""
        self._require_whole()
        if self._adapters:
            self.policy.float()  # in bf16, a small change to a weight would be rounded away
            self._adapters.merge()
            self._adapters = None
            self._frozen.forget("policy.")
            self._start.note_loaded(self)
        self.policy.save(folder)

    def export_adapter(self, folder: Path) -> None:
        """Write the actor's adapters alone, for ``PeftModel.from_pretrained``."""
        if not self._adapters:
            raise SettingError(
                "this run trained the whole model, so it has no adapter; leave out --adapter"
            )
        self._require_whole()
        self._adapters.save(folder, changed=set(self.state_dict(keep_vars=True).values()))
        self.policy.tokenizer.save_pretrained(folder)

    def _require_whole(self) -> None:
        if self._mesh is not None:
            raise SettingError(
                "this process holds only a shard of the model; export it from a checkpoint, with "
                "the export command or load_policy(run).export(folder)"
            )

    def _dtype_for(self, source: Source) -> str:
        return self.frozen_dtype if source.adapter or self.lora else "float32"

    def _text_model(self, source: Source, dtype: str, mesh: Any = None) -> TextModel:
        settings = (self.temperature, self.chat_template, self.stop)
        return TextModel(source.base, dtype, *settings, source.tokenizer(), source.revision, mesh)

    def _make_trainable(self, model: Any, source: Source, whose: str | None) -> Adapters | None:
        """It also notes a digest of what was read, under ``whose``, before training changes it."""
        if whose:
            self._digests[f"{whose} base model"] = weights.digest(model.parameters())
        if self.gradient_checkpointing:
            trunk.switch_on_checkpointing(model)
        if not (source.adapter or self.lora):
            return None
        with sharding.keeping_shards(model, source.adapter):
            adapters = Adapters(model, source.adapter, self.lora)
        self._adapter_weights.update(adapters.trained)
        if whose and source.adapter:
            self._digests[f"{whose} starting adapter"] = adapters.digest
        return adapters

    def _critic_trunk(self) -> tuple[Any, int]:
        name = self.critic_name
        source, has_own = source_of(name), name != self.model_name
        if has_own and source.tokenizer().get_vocab() != self.policy.tokenizer.get_vocab():
            raise SettingError(
                f"critic_model '{name}' has another vocabulary than the actor; choose one with "
                "the same tokenizer, or leave it out"
            )
        dtype = self._dtype_for(source)
        model = sharding.load_model(source.base, dtype, False, source.revision, self._mesh)
        width, layers = model.get_output_embeddings().in_features, pretrained.trunk_of(model)
        with sharding.sharding_of(layers).in_step():
            self._critic_shares_prompts = trunk.can_share_prompts(layers)
        self._make_trainable(model, source, "the critic's" if has_own else None)
        return layers, width

    @property
    def _critic_sharding(self) -> sharding.Unsharded:
        return self.policy.sharding if self.critic is None else sharding.sharding_of(self.critic)

    def _value(self, batch: TensorDict) -> Tensor:
        return self._read_value(self._critic_features(batch), batch)

    def _read_value(self, features: Tensor, batch: TensorDict) -> Tensor:
        assert self.value_head is not None
        return per_step(self.value_head(features).squeeze(-1), batch)

    def _critic_features(self, batch: TensorDict, of_actor: Tensor | None = None) -> Tensor:
        if self.critic is not None:
            texts = prompts_and_responses(batch)
            return self.policy.features_of(self.critic, self._critic_shares_prompts, *texts)
        return self.policy.features(*prompts_and_responses(batch)) if of_actor is None else of_actor

    def _reference_log_prob(self, batch: TensorDict) -> Tensor:
        model = self.reference or self.policy

        def log_prob(rows: TensorDict) -> Tensor:
            return per_step(model.score(*texts_of(rows))[0], rows)

        adapters = None if self._start.values else self._adapters
        first = adapters.as_at_first() if adapters else self._start.restored(self)
        with self._frozen.as_at_first(self), first:
            return self._in_passes(log_prob, batch, model.sharding)

    def steps_per_pass(self, spaces: Spaces, samples: TensorDict) -> int:
        """Sharded processes must call it equally often, so ``score_policy`` does the cutting."""
        rows = self.responses_per_pass if self._mesh is None else len(samples)
        return rows * samples.shape[1]

    def _in_passes(self, function: Any, batch: TensorDict, used: sharding.Unsharded) -> Tensor:
        """So that activations never exist for the whole rollout."""
        with nullcontext() if torch.is_grad_enabled() else used.in_step():
            return in_micro_batches(function, batch, self.responses_per_pass * batch.shape[1])


@contextmanager
def _in_eval_mode(module: nn.Module) -> Iterator[None]:
    training = [layer for layer in module.modules() if layer.training]
    module.eval()
    try:
        yield
    finally:
        for layer in training:
            layer.training = True
