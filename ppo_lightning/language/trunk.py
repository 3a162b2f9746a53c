"""Passing prompts and responses through a model's layers: each prompt once, in little memory."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.language import pretrained
from ppo_lightning.language.tokens import model_inputs


def features(trunk: Any, prompts: Tensor, responses: Tensor, share: bool) -> Tensor:
    """``[B, n, width]``: the last layer's output at the position before each response token.

    With ``share``, rows with one prompt attend to one pass over it, which gets all their gradient.
    """
    prompts, responses, rows = distinct_pairs(prompts, responses)
    tokens, steps = torch.cat([prompts, responses[:, :-1]], 1), responses.shape[1]
    different, prompt_of = distinct(prompts)
    # A layer that is run again in the backward pass would write to the cache twice.
    recomputed = trunk.is_gradient_checkpointing and torch.is_grad_enabled()
    if not share or recomputed or len(different) == len(prompts):
        return run(trunk, tokens).last_hidden_state[:, -steps:].index_select(0, rows)
    read, cache = begin(trunk, different)
    found = [read.last_hidden_state[:, -1:].index_select(0, prompt_of)]
    if steps > 1:
        cache.reorder_cache(prompt_of)
        found.append(extend(trunk, tokens, steps - 1, cache).last_hidden_state)
    return torch.cat(found, 1).index_select(0, rows)


def distinct(tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The different rows, and for each row the place of its own among them."""
    places: dict[tuple[int, ...], int] = {}
    rows = [places.setdefault(tuple(row), len(places)) for row in tokens.tolist()]
    return tokens.new_tensor(list(places)), tokens.new_tensor(rows)


def distinct_pairs(prompts: Tensor, responses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As ``distinct``. A model that is sure of its answer gives a group the same response."""
    pairs, rows = distinct(torch.cat([prompts, responses], 1))
    return pairs[:, : prompts.shape[1]], pairs[:, prompts.shape[1] :], rows


def run(network: Any, tokens: Tensor, **options: Any) -> Any:
    """One pass with no cache."""
    with _checkpointing_in_eval_mode(network):
        return _call(network, **model_inputs(tokens), **options, use_cache=False)


def begin(network: Any, prompts: Tensor, **options: Any) -> tuple[Any, Any]:
    """The output for the prompts, and the cache that holds them."""
    output = _call(network, **model_inputs(prompts), **options, use_cache=True)
    return output, _cache_in(output)


def extend(network: Any, tokens: Tensor, new: int, cache: Any) -> Any:
    """The output for the last ``new`` tokens. The cache holds the others, and gains these."""
    inputs = model_inputs(tokens)
    for name in ("input_ids", "position_ids"):
        inputs[name] = inputs[name][:, -new:]
    # transformers renamed it during version 5.
    name = "cache" if "cache" in _parameters(network) else "past_key_values"
    return _call(network, **inputs, **{name: cache}, use_cache=True)


@torch.no_grad()
def can_share_prompts(trunk: Any) -> bool:
    """Whether its whole past is attention's keys and values. A recurrent state is not."""
    caches = pretrained.library("transformers.cache_utils")
    with pretrained.quietly():
        _, cache = begin(trunk, torch.tensor([[0, 1]]))
    plain = (caches.DynamicLayer, caches.DynamicSlidingWindowLayer)
    return (
        type(cache) is caches.DynamicCache
        and all(type(layer) in plain for layer in cache.layers)
        and cache.get_seq_length() == 2
    )


def switch_on_checkpointing(network: Any) -> None:
    # transformers renamed it during version 5.
    enable = getattr(network, "activation_checkpointing_enable", None)
    try:
        (enable or network.gradient_checkpointing_enable)({"use_reentrant": False})
    except ValueError as error:
        raise SettingError(f"gradient_checkpointing=true: {first_line(error)}") from error


@contextmanager
def _checkpointing_in_eval_mode(network: Any) -> Iterator[None]:
    """transformers checkpoints only a layer that is in train mode, where it would also drop out.

    So each is in train mode as it is entered, and out of it again once it calls a part of its own.
    """
    with ExitStack() as undo:
        if torch.is_grad_enabled() and network.is_gradient_checkpointing:
            kind = pretrained.library("transformers.modeling_layers").GradientCheckpointingLayer
            for layer in network.modules():
                if isinstance(layer, kind) and not layer.training:
                    _enter_in_train_mode(layer, undo)
        yield


def _enter_in_train_mode(layer: torch.nn.Module, undo: ExitStack) -> None:
    def leave(*_: Any) -> None:
        layer.training = False

    layer.training = True
    undo.callback(leave)
    for part in layer.children():
        undo.enter_context(part.register_forward_pre_hook(leave))


def _call(network: Any, **arguments: Any) -> Any:
    """Architectures without positions or a logit shortcut get neither."""
    accepted = _parameters(network)
    for name in ("position_ids", "logits_to_keep"):
        if name not in accepted:
            arguments.pop(name, None)
    return network(**arguments)


def _parameters(network: Any) -> Any:
    return inspect.signature(network.forward).parameters


def _cache_in(output: Any) -> Any:
    kind = pretrained.library("transformers").Cache
    return next((value for value in output.values() if isinstance(value, kind)), None)
