"""Cloning written responses, and distilling one language model into another."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import batches, fit, small_data, small_ppo
from tensordict import TensorDict
from tiny_language import WORDS, plain_log_probs, save_model, small_agent, small_prompts
from torch.testing import assert_close

from ppo_lightning import Cloning, Distillation, PPOError
from ppo_lightning.language.tokens import TOKEN_SPACES

TEMPLATE = (
    "{% for m in messages %}{{ m.content }} {{ 'was' if m.role == 'user' else 'bad' }} {% endfor %}"
)


def built(**settings):
    agent = small_agent(save_model(**settings))
    agent.build(TOKEN_SPACES, critic=False)
    return agent.eval()


def write(*rows):
    Path("said.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "said.jsonl"


def test_a_response_longer_than_the_rollout_is_cloned_whole_with_its_ending():
    source = write({"prompt": "the film", "response": " was so so so good"})
    model = small_ppo(agent=small_agent(), transforms=[Cloning(source, 2)], learning_rate=0)
    (row,) = fit(model, small_prompts(1), max_epochs=1)
    said = {"observation": [[[4], [5]] + [[-1]] * 4], "action": [[6, 7, 7, 7, 2, 0]]}
    network = model.agent.policy.network.eval()
    expected = plain_log_probs(network, TensorDict(said, [1, 6])).mean().item()
    assert row["cloning/loss"] == pytest.approx(-2 * expected, rel=1e-5)


def test_responses_follow_the_chat_template_and_end_as_it_ends_a_turn():
    turns = [{"role": "user", "content": "so"}, {"role": "assistant", "content": "good"}]
    source = write({"messages": turns}, {"prompt": "the film", "completion": "so good"})
    recordings = built(chat_template=TEMPLATE, eos_token_id=[0, 3]).read_recordings([source])
    texts = [" ".join(WORDS[t] for t in row) for row in recordings.prompts + recordings.responses]
    assert texts == ["so was", "the film was", "good bad", "so good bad"]


def test_pretraining_teaches_the_responses():
    Path("said.csv").write_text("prompt,response\nthe film was,so good\nso,bad")
    cloning = Cloning("said.csv", 0, pretrain_steps=25, pretrain_rate=0.03)
    model, data = small_ppo(agent=small_agent(), transforms=[cloning]), small_prompts(1)
    fit(model, data, max_epochs=1)
    said = {each["prompt"]: each["response"].strip() for each in data.respond(model.agent, 3, 0)}
    assert (said["the film was"], said["so"]) == ("so good", "bad")


def test_unusable_recordings_are_refused_with_their_line():
    agent = built()
    for row, message in [
        ({"prompt": "so", "answer": "good"}, "line 1 has no response"),
        ({"prompt": "so", "response": " so" * 15}, "line 1: 17 tokens of prompt and response"),
    ]:
        with pytest.raises(PPOError, match=message):
            agent.read_recordings([write(row)])
    with pytest.raises(PPOError, match=r"give a \.jsonl or a \.csv file"):
        agent.read_recordings(["played.npz"])


def test_the_estimate_has_the_mean_and_the_gradient_of_the_kl():
    teacher = built().load_teacher(save_model("teacher"))
    logits = torch.randn(3, 5, requires_grad=True)
    old, new, taught = logits.log_softmax(-1)
    old, taught = old.detach(), taught.detach()
    scored = TensorDict(old_log_prob=old, log_prob=new, log_ratio=new - old)
    found = (old.exp() * teacher.terms(scored, taught)["loss"]).sum()
    exact = (new.exp() * (new - taught)).sum()
    assert_close(found, exact)
    assert_close(*(torch.autograd.grad(kl, logits, retain_graph=True) for kl in (found, exact)))


def test_a_model_or_a_run_is_asked_about_the_students_own_tokens():
    def taught(source):
        model = small_ppo(agent=small_agent(), transforms=[Distillation(source)], learning_rate=0.1)
        batch = batches(model, small_prompts(1))[0]
        model.trainer.save_checkpoint("student.ckpt")
        return batch, model.agent.policy.network.eval()

    reads_padding = save_model("teacher", "bart")
    batch, trained = taught(reads_padding)
    network = transformers.AutoModelForCausalLM.from_pretrained(reads_padding)
    assert_close(batch["distillation_targets"], plain_log_probs(network, batch))
    batch, _ = taught("student.ckpt")
    assert_close(batch["distillation_targets"], plain_log_probs(trained, batch))


def test_a_teacher_that_cannot_read_the_tokens_is_refused():
    folder, agent, control = save_model("teacher"), built(), small_ppo()
    words = Path(folder, "tokenizer.json")
    words.write_text(words.read_text().replace("film", "book"))
    with pytest.raises(PPOError, match="another vocabulary"):
        agent.load_teacher(folder)
    fit(control, small_data(rollouts=1))
    control.trainer.save_checkpoint("control.ckpt")
    with pytest.raises(PPOError, match="ActorCritic, which cannot read tokens"):
        agent.load_teacher("control.ckpt")


def test_a_teacher_reads_conversations_that_each_fit_its_context():
    teacher = built().load_teacher(save_model("teacher"))
    long_prompt = {"observation": [[-1] * 12, [4] * 12], "action": [2, -1], "reply_length": [0, 0]}
    long_reply = {"observation": [[-1] * 12, [5] * 12], "action": [2, 3], "reply_length": [11, 0]}
    rows = torch.stack([TensorDict(each, [2]) for each in (long_prompt, long_reply)])
    alone = torch.cat([teacher.targets(row[None], {}) for row in rows])
    assert_close(teacher.targets(rows, {}), alone)
    rows["observation"][0, 0] = 4
    with pytest.raises(PPOError, match="reads 16 tokens, and these texts have up to 25"):
        teacher.targets(rows, {})
