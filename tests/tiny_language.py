"""A randomly initialised language model of eight tokens, and rewards for its responses."""

from copy import deepcopy
from pathlib import Path

import torch
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from ppo_lightning import LanguageAgent, TokenRollouts

WORDS = ["<end>", "<unknown>", "good", "bad", "the", "film", "was", "so"]
END = 0
PROMPTS = ["the film was", "so", "the film was so so"]
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 16,
}
ARCHITECTURES = {
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16},
    "llama": LAYERS,
    # A sliding window, and a cap on the logits.
    "gemma2": LAYERS
    | {
        "num_key_value_heads": 1,
        "head_dim": 8,
        "sliding_window": 3,
        "final_logit_softcapping": 1.0,
    },
    # Its layers drop out by their own mode, and not by their parts'.
    "opt": LAYERS
    | {"num_hidden_layers": 3, "ffn_dim": 16, "word_embed_proj_dim": 16, "dropout": 0.5},
    # A recurrent state in place of a cache.
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1},
    # It reads padding as text.
    "rwkv": {"hidden_size": 16, "num_hidden_layers": 2, "context_length": 16},
    # It counts padding among the positions.
    "bart": {
        "d_model": 16,
        "decoder_layers": 1,
        "encoder_layers": 1,
        "decoder_attention_heads": 2,
        "decoder_ffn_dim": 16,
        "max_position_embeddings": 16,
        "init_std": 0.2,
    },
    # So does its attention's temperature, which here rises every two tokens.
    "llama4_text": LAYERS
    | {
        "num_hidden_layers": 2,
        "no_rope_layers": [1, 0],
        "num_key_value_heads": 1,
        "head_dim": 8,
        "intermediate_size_mlp": 16,
        "num_local_experts": 2,
        "attention_chunk_size": 4,
        "floor_scale": 2,
        "attn_scale": 1.0,
    },
    # It reads a text of over 8 tokens on another scale.
    "phi3": LAYERS
    | {
        "original_max_position_embeddings": 8,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": [1.0] * 4,
            "long_factor": [8.0] * 4,
        },
    },
    "roberta": LAYERS,
}


def save_model(
    folder="tiny", kind="gpt2", chat_template=None, labels=None, words=WORDS, **generation
):
    """Padding and the end of a text share an id. With ``labels`` it is a classifier."""
    torch.manual_seed(0)
    ids = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(WORDS), initializer_range=0.2, **ids, **deepcopy(ARCHITECTURES[kind])
    )
    if labels:
        config.id2label = dict(enumerate(labels))
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.generation_config.update(**generation)
    model.save_pretrained(folder)
    reader = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unknown>"))
    reader.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=reader, eos_token="<end>", pad_token="<end>", chat_template=chat_template
    ).save_pretrained(folder)
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    return str(Path(folder).resolve())


def plain_log_probs(model, batch, temperature=1.0):
    """transformers' own forward pass, on one unpadded text at a time."""
    found = torch.zeros(batch.shape)
    for at, row in enumerate(batch):
        prompt, response = (row[key][row[key] >= 0] for key in ("observation", "action"))
        text = torch.cat([prompt, response[:-1]])[None]
        scores = model(text).logits[0, len(prompt) - 1 :].float() / temperature
        found[at, : len(response)] = scores.log_softmax(-1)[range(len(response)), response]
    return found


def goodness(prompt, response):
    return response.split().count("good") / 4


def brevity(prompt, response):
    return None if prompt == "so" else -len(response.split())


def small_agent(model=None, **settings):
    return LanguageAgent(model or save_model(), **settings)


def small_prompts(rollouts=2, reward=goodness, prompts="prompts.txt", **settings):
    settings = {"num_envs": 8, "rollout_steps": 4} | settings
    tokens = rollouts * settings["num_envs"] * settings["rollout_steps"]
    return TokenRollouts(prompts, reward, total_steps=tokens, **settings)


def write_config(**agent):
    """``tiny.yaml``, which is PPO with a critic and a token penalty, as ``sentiment`` is."""
    data = {"prompts": "prompts.txt", "reward": "tiny_language.goodness"}
    penalty = {"class_path": "ReferenceKL", "init_args": {"coefficient": 1.0, "target_kl": 0.1}}
    config = {
        "seed_everything": 1,
        "data": {"class_path": "TokenRollouts", "init_args": data},
        "model": {
            "agent": {"class_path": "LanguageAgent", "init_args": {"model": save_model()} | agent},
            "transforms": ["NormalizeScores", penalty],
            "learning_rate": 0.02,
            "update_epochs": 2,
            "minibatch_size": 16,
        },
    }
    Path("tiny.yaml").write_text(yaml.safe_dump(config))
    sizes = ["--data.num_envs=8", "--data.rollout_steps=4", "--data.total_steps=120"]
    return ["fit", "--config=tiny.yaml", *sizes]
