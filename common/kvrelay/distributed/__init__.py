"""The ranks of one worker: how they divide a model, meet, and exchange activations."""
