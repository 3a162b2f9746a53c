"""Tuning a language model: a prompt starts an episode, and a token is an action.

``transformers`` and ``peft`` are imported only when a model is loaded.
"""
