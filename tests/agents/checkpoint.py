"""A tiny random model with room for an agent's prompt, and how its replies spell a call."""

import json
from pydoc_data.topics import topics

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.support.models import random_model
from tests.support.templates import _template

CONTEXT = 131_072
# The form of Qwen3-Coder, in which an argument has no type and a string has no quotes.
XML = _template(
    "<tool_call>\n<function={{ c.function.name }}>\n"
    "{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n"
    "{{ value if value is string else value | tojson }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}",
)


def save(folder, template):
    """Its tokenizer has merges, learnt from Python's help, which make prompts a third as long."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=4000,
        special_tokens=["<s>", "</s>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(topics.values(), trainer)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    random_model(
        vocab_size=tokenizer.get_vocab_size(),
        bos_token_id=0,
        eos_token_id=1,
        max_position_embeddings=CONTEXT,
        hidden_size=32,
        num_attention_heads=1,
        num_key_value_heads=1,
    ).bfloat16().save_pretrained(folder)
    return folder


def hermes_call(name, **arguments):
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def xml_call(name, **arguments):
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in arguments.items()}
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
