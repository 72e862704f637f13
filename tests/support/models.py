"""Tiny checkpoints, made on the spot."""

import copy
import json
from types import SimpleNamespace

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Mistral4ForCausalLM,
    PreTrainedTokenizerFast,
)
from transformers.convert_slow_tokenizer import bytes_to_unicode

# A token is a byte, with the byte's value as its id. Then come the special ones.
BOS, EOS, TURN = 256, 257, 258
VOCABULARY = 261  # Padded beyond the tokenizer's, as real models are.
CONFIG_EOS = ord("#")  # In generation_config.json only, and not a special token.

TEMPLATE = (
    "<s>{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)

# What the scripted model says after each token. Any other token is followed by the next id.
SCRIPT = {
    ord("z"): ord("a"),
    ord("$"): 0xE2,  # The three bytes of a euro sign, then the alphabet.
    0xE2: 0x82,
    0x82: 0xAC,
    0xAC: ord("a"),
    ord("."): EOS,
    EOS: ord("A"),
    ord("C"): TURN,
    TURN: ord("D"),
    ord("\n"): ord("a"),
}

DELTA_NET = {"linear_num_key_heads": 2, "linear_key_head_dim": 12}
DELTA_NET |= {"linear_num_value_heads": 6, "linear_value_head_dim": 40}


def save_tokenizer(folder, words=(), template=TEMPLATE, numbers=0, special=()):
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary |= {str(token): token for token in range(256, 256 + numbers)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|turn|>", *special])
    tokenizer.add_tokens(list(words))
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)


def tiny_config(kind, **overrides):
    """An override of `...` leaves that setting out."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 96,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "initializer_range": 0.12,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    given = {name: value for name, value in (settings | overrides).items() if value is not ...}
    return AutoConfig.for_model(kind, **copy.deepcopy(given))


def random_model(kind="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    return roughened(model_for(tiny_config(kind, **overrides)))


def roughened(model):
    """The weights are large enough that attention is sharp, so a wrong position shows."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias") or "norm" in name or "ln_" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
        if name.endswith(("A_log", "dt_bias", ".D")):  # A state lasts for tens of tokens, or more.
            parameter.data = torch.randn_like(parameter) / 2 - 4 * name.endswith("A_log")
        if name.endswith("A_log") and getattr(model.config, "linear_lower_bound", None):
            parameter.data += 5  # The bound keeps its decay slow, and this only scales a sigmoid.
        if name.endswith(("sinks", "router.scale", "per_expert_scale")):
            parameter.data = 1 + torch.randn_like(parameter) / 2 + 2 * name.endswith("sinks")
        if name.endswith(("hc.base", "hc.scale", "hc_base", "hc_scale", "_ape", "position_bias")):
            parameter.data = torch.randn_like(parameter)
        if name.endswith("compress_gate"):
            parameter.data = 0.12 * torch.randn_like(parameter)
        if name.endswith(("conv1d.weight", "conv.conv.weight")):
            parameter.data = torch.randn_like(parameter) / 2
        if "mixer" in name and parameter.dim() == 2 and "down" not in name:
            parameter.data = 0.12 * torch.randn_like(parameter)  # Its own initializer is too faint.
    for name, buffer in model.named_buffers():
        if name.endswith(("bias", "layer_scalar")) and "attn" not in name:
            buffer += 0.2 * torch.randn_like(buffer)
        if name.endswith("tid2eid"):
            buffer += torch.rand(len(buffer), model.config.n_routed_experts).argsort()[
                :, : buffer.shape[1]
            ]
    return model


def _with_head(text_model):
    """For the models that transformers has only together with their image encoders."""

    class TextForCausalLM(text_model.__base__):
        config_class = text_model.config_class

        def __init__(self, config):
            super().__init__(config)
            self.model = text_model(config)
            self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
            self.post_init()

        def forward(self, *inputs, **options):
            return SimpleNamespace(logits=self.lm_head(self.model(*inputs, **options)[0]))

    return TextForCausalLM


_TEXT_MODELS = {
    "glm5_next_text": "Glm5Next",
    "qwen3_vl_text": "Qwen3VL",
    "qwen3_vl_moe_text": "Qwen3VLMoe",
}


def model_for(config):
    if name := _TEXT_MODELS.get(config.model_type):
        whole = _with_head(getattr(transformers, f"{name}TextModel"))
        return whole._from_config(config, attn_implementation="eager").eval()
    if config.model_type == "mistral4":  # transformers maps it to no language model.
        return Mistral4ForCausalLM._from_config(config, attn_implementation="eager").eval()
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def hybrid_model(kind="qwen3_5_text", **overrides):
    """Three gated delta nets and one attention, with heads that divide among up to four ranks."""
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 32, "num_hidden_layers": 4}
    return random_model(kind, **sizes | DELTA_NET | overrides)


def windowed_model():
    """Its cache has three groups, one of which is padded: full attention, and two of a window."""
    kinds = (
        ["sliding_attention"] * 3 + ["full_attention", "sliding_attention"] * 2 + ["full_attention"]
    )
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    return random_model(
        "gemma3_text", num_hidden_layers=8, layer_types=kinds, sliding_window=24, **sizes
    )


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    save_tokenizer(folder)
    return folder


def save_scripted(folder):
    save(scripted_llama(SCRIPT, VOCABULARY), folder)
    edit_json(folder / "generation_config.json", eos_token_id=[CONFIG_EOS])
    return folder


def save_talking(folder, words, template):
    """After a newline it says the words, each one token, and ends."""
    ids = list(range(TURN + 1, TURN + 1 + len(words)))
    script = dict(zip([ord("\n"), *ids], [*ids, EOS], strict=True))
    scripted_llama(script, ids[-1] + 1).save_pretrained(folder)
    save_tokenizer(folder, words, template)
    return folder


@torch.no_grad()
def scripted_llama(script, vocabulary, layers=1):
    """Its layers add nothing, so its greedy answers can be worked out by hand from the script."""
    model = random_model(hidden_size=288, num_hidden_layers=layers, vocab_size=vocabulary)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(1)
    model.model.embed_tokens.weight.copy_(torch.eye(vocabulary, 288))
    model.lm_head.weight.zero_()
    for token in range(vocabulary):
        model.lm_head.weight[script.get(token, (token + 1) % vocabulary), token] = 1
    return model.bfloat16()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
