"""A randomly initialised language model of eight tokens, and rewards for its responses."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from ppo_lightning import LanguageAgent, TokenRollouts

WORDS = ["<end>", "<unknown>", "good", "bad", "the", "film", "was", "so"]
END = 0
PROMPTS = ["the film was", "so", "the film was so so"]
ARCHITECTURES = {
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 16},
    "llama": {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 16,
    },
}


def save_model(folder="tiny", kind="gpt2", chat_template=None, labels=None, **generation):
    """Padding and the end of a text share an id. With ``labels`` it is a classifier."""
    torch.manual_seed(0)
    ids = {"bos_token_id": END, "eos_token_id": END, "pad_token_id": END}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(WORDS), initializer_range=0.2, **ids, **ARCHITECTURES[kind]
    )
    if labels:
        config.id2label = dict(enumerate(labels))
        model = transformers.AutoModelForSequenceClassification.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.generation_config.update(**generation)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>", chat_template=chat_template
    ).save_pretrained(folder)
    Path("prompts.txt").write_text("\n".join(PROMPTS))
    return str(Path(folder).resolve())


def goodness(prompt, response):
    return response.split().count("good") / 4


def small_agent(model=None, **settings):
    return LanguageAgent(model or save_model(), **settings)


def small_prompts(rollouts=2, reward=goodness, prompts="prompts.txt", **settings):
    settings = {"num_envs": 8, "rollout_steps": 4} | settings
    tokens = rollouts * settings["num_envs"] * settings["rollout_steps"]
    return TokenRollouts(prompts, reward, total_steps=tokens, **settings)
