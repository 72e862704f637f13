"""What is known about the request fields of other servers and clients.

The names are those of OpenAI, Anthropic, vLLM, SGLang, llama.cpp, Ollama, OpenRouter, LiteLLM and
Triton.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Unsupported(NamedTuple):
    """A field that would change the answer, and that we cannot honour."""

    neutral: tuple[object, ...] = ("", [], {})
    """The values that ask for nothing. They are accepted."""
    instead: str = ""
    """Our way to ask for the same, if there is one."""


UnsupportedFields = Mapping[str, Unsupported]


def _unless(*neutral: object, instead: str = "") -> Unsupported:
    return Unsupported(neutral, instead)


def _use(instead: str) -> Unsupported:
    return Unsupported(instead=instead)


def _each(names: str, rule: Unsupported) -> dict[str, Unsupported]:
    return dict.fromkeys(names.split(), rule)


HARMLESS = {
    # Labels and hints.
    *("user", "metadata", "client_metadata", "safety_identifier", "service_tier", "prediction"),
    *("request_id", "session_id", "prompt_cache_key", "prompt_cache_retention", "cache_control"),
    *("prompt_cache_options", "include_obfuscation", "store", "summary", "defer_loading"),
    *("guided_decoding_backend", "disable_any_whitespace", "disable_fallback"),
    *("spaces_between_special_tokens", "encrypted_content", "provider_specific_fields"),
    # What SDKs add to a reply that they send back.
    *("id", "index", "status", "annotations", "parsed", "parsed_arguments"),
}
"""These are accepted and not logged."""

LOOKALIKES = {"models", "mode", "speed", "context", "route", "return_tokens"}
"""Fields in their own right, although they are spelt nearly as one of ours is."""

MAIN_FIELDS = {
    "content": {"content", "tool_calls", "reasoning", "reasoning_content", "summary"},
    "arguments": {"arguments"},
    "schema": {"schema", "type"},
}
"""Our optional fields that hold what a message, a call or a format says. If an object has none of
the names listed for its own, an unknown field is taken to hold that, and is refused."""

OF_PROMPTS: UnsupportedFields = {
    "chat_template": _use("--chat-template"),
    "documents": _use("chat_template_kwargs.documents"),
    "functions": _use("tools"),
    "enable_thinking": _use("chat_template_kwargs.enable_thinking"),
    "reasoning": _use("reasoning_effort"),
    "thinking": _use("reasoning_effort"),
    "think": _use("reasoning_effort"),
    "system": _use("a system message"),
    "parse_special": _unless(True),
    **_each("suffix input_prefix input_suffix input_extra generation_prompt task", Unsupported()),
    **_each("prompt_embeds input_embeds input_ids image images image_data", Unsupported()),
    **_each("audio_data video_data multi_modal_data session_params", Unsupported()),
    # Ours, on a route that does not take them.
    **_each("prompt messages input instructions", Unsupported()),
}

OF_REQUESTS: UnsupportedFields = {
    **OF_PROMPTS,
    # Sampling. A field that only tunes one of these, such as mirostat_tau, changes nothing alone.
    **_each("best_of length_penalty typical_p typical typ_p tfs tfs_z", _unless(1)),
    **_each("num_beams guidance_scale", _unless(1)),
    **_each("top_a mirostat mirostat_mode dynatemp_range xtc_probability", _unless(0)),
    **_each("dry_multiplier no_repeat_ngram_size smoothing_factor n_indent", _unless(0)),
    **_each("epsilon_cutoff eta_cutoff use_beam_search watermarking", _unless(0)),
    **_each("top_n_sigma adaptive_target t_max_predict_ms", _unless(0, -1)),
    **_each("logits_processors custom_logit_processor repetition_detection", Unsupported()),
    **_each("lora lora_path lora_name lora_request", _use("the adapter's name as model")),
    "stop_regex": Unsupported(),
    "watermark": _unless(False, {}, {"enabled": False}),
    "do_sample": _unless(True, instead="temperature 0"),
    "repeat_penalty": _unless(1, instead="repetition_penalty"),
    "random_seed": _use("seed"),
    "sampling_seed": _use("seed"),
    "sampling_params": _use("its fields at the top level"),
    "extra_key": _use("cache_salt"),
    # Length and stops.
    **_each("n_predict num_predict max_new_tokens", _unless(-1, instead="max_tokens")),
    "min_new_tokens": _unless(0, instead="min_tokens"),
    "n_cmpl": _unless(1, instead="n"),
    "stop_sequences": _use("stop"),
    "no_stop_trim": _unless(False, instead="include_stop_str_in_output"),
    **_each("thinking_token_budget thinking_budget thinking_budget_tokens", _unless(-1)),
    "reasoning_budget": _unless(-1),
    "max_tool_calls": Unsupported(),
    "truncation_side": _unless("left"),
    "transforms": _use("truncate_prompt_tokens"),
    # Formats.
    **_each("json_schema regex ebnf grammar guided_decoding", _use("structured_outputs")),
    **_each("structural_tag guided_whitespace_pattern", Unsupported()),
    "function_call": _unless("none", "auto", instead="tool_choice"),
    "verbosity": _unless("medium"),
    # What is returned.
    "modalities": _unless([], ["text"]),
    "n_probs": _unless(0, instead="logprobs"),
    **_each("audio logprob_token_ids", Unsupported()),
    **_each("include_reasoning separate_reasoning", _unless(True)),
    **_each("return_tokens_as_token_ids post_sampling_probs background", _unless(False)),
    **_each("return_hidden_states", _unless(False)),
    # Work that another service would do.
    **_each("previous_response_id conversation plugins moderation", Unsupported()),
    "web_search_options": _unless(),
    # Ours, on a route that does not take them.
    **_each("tools chat_template_kwargs reasoning_effort text", Unsupported()),
    **_each("max_completion_tokens max_output_tokens", _use("max_tokens")),
    **_each("guided_json guided_regex guided_choice guided_grammar", _use("structured_outputs")),
    "response_format": _unless({"type": "text"}, instead="structured_outputs"),
    "tool_choice": _unless("none", "auto"),
    "top_logprobs": _unless(0),
    "truncation": _unless("disabled", instead="truncate_prompt_tokens"),
    **_each("continue_final_message stream", _unless(False)),
}

OF_RESPONSES: UnsupportedFields = {
    **OF_REQUESTS,
    **_each("max_completion_tokens max_new_tokens", _use("max_output_tokens")),
    "reasoning_effort": _use("reasoning.effort"),
    "response_format": _unless({"type": "text"}, instead="text.format"),
    "add_generation_prompt": _unless(True),
}

OF_ANTHROPIC: UnsupportedFields = {
    **OF_REQUESTS,
    **_each("container mcp_servers", Unsupported()),
    "reasoning_effort": _use("output_config.effort"),
    "response_format": _unless({"type": "text"}, instead="output_config.format"),
}

OF_KSERVE: UnsupportedFields = {
    **OF_REQUESTS,
    "timeout": _unless(0),
    "embedding_request": Unsupported(),
}

OF_MESSAGES: UnsupportedFields = {
    **_each("refusal audio images thinking thinking_blocks reasoning_details tools", Unsupported()),
    **_each("prefix partial", _unless(False, instead="continue_final_message")),
    **_each("text parts", _use("content")),
    "function_call": _use("tool_calls"),
    "tool_calls": Unsupported(),  # In a message of /v1/responses, where calls are items.
}

OF_STRUCTURES: UnsupportedFields = {
    **_each("structural_tag whitespace_pattern", Unsupported()),
    "disable_additional_properties": _unless(False),
}

OF_RESPONSE_FORMATS: UnsupportedFields = {"schema": _use("json_schema.schema")}
OF_TEXT_FORMATS: UnsupportedFields = {"json_schema": _use("schema")}
OF_FUNCTIONS: UnsupportedFields = {"input_schema": _use("parameters")}
OF_REASONING: UnsupportedFields = {
    "max_tokens": Unsupported(),
    "exclude": _unless(False),
    "enabled": _unless(True, instead="effort"),
    "mode": _unless("standard"),
}
