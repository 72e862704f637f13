"""Runs a model's chat template in a sandbox process, so that all of a chat reaches the prompt."""
