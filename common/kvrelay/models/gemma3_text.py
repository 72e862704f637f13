"""Gemma 3's text model: Gemma 2 with a norm on each head in place of the cap on scores."""

from transformers import Gemma3TextConfig

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.weights import rms_norm
from kvrelay.models.gemma2 import gemma


def build(config: Gemma3TextConfig) -> Decoder:
    return gemma(config, head_norm=rms_norm(config, offset=1), sees_ahead=True)
