"""A tiny checkpoint of each family that takes images, and transformers as its oracle."""

import importlib
import inspect
import itertools
import re
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from tests.support import architectures, models
from tests.support.architectures import TWO_KINDS, rope

VOCABULARY, FIRST_WORD = 280, models.TURN + 1
FRAME_RATE = 2

# As real ones do, it trims each text, and writes less before an image than before a text.
TEMPLATE = (
    "<s>{% for m in messages %}<|turn|>{{ m.role }}:{% if m.content is string %} {{ m.content }}"
    "{% else %}{{ ' ' if m.content[0].type == 'text' }}{% for p in m.content %}"
    "{{ p.text | trim if p.type == 'text' else 'IMAGE' if p.type == 'image' else 'VIDEO' }}"
    "{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


class Kind(NamedTuple):
    """What the families with one style of prompt have in common."""

    words: dict
    """Its special tokens, under the names that transformers' processor gives them."""
    image: str
    video: str
    processor: str
    processing: dict


class Family(NamedTuple):
    model_type: str
    kind: Kind
    text: architectures.Case
    vision: dict
    outer: dict | None = None

    @property
    def takes_video(self):
        return self.model_type not in ("idefics3", "gemma3")


IDEFICS = Kind(
    {
        "image_token": "<image>",
        "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>",
    },
    "<image>",
    "<video>",
    "Idefics3ImageProcessorPil",
    {"size": {"longest_edge": 72}, "max_image_size": {"longest_edge": 24}},
)
QWEN = Kind(
    {f"{name}_token": f"<|{name}_pad|>" for name in ("image", "video")}
    | {f"vision_{name}_token": f"<|vision_{name}|>" for name in ("start", "end")},
    "<|vision_start|><|image_pad|><|vision_end|>",
    "<|vision_start|><|video_pad|><|vision_end|>",
    "Qwen2VLImageProcessorPil",
    {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 6400}},
)
GEMMA_3 = Kind(
    {
        "image_token": "<image_soft_token>",
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
    },
    "<start_of_image>",
    "",
    "Gemma3ImageProcessorPil",
    {"size": {"height": 40, "width": 40}},
)
GEMMA_4 = Kind(
    {
        "image_token": "<|image|>",
        "video_token": "<|video|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
    },
    "<|image|>",
    "<|video|>",
    "Gemma4ImageProcessorPil",
    {"patch_size": 4, "max_soft_tokens": 140, "pooling_kernel_size": 2},
)
GLM = Kind(
    {f"{name}_token": f"<|{name}|>" for name in ("image", "video")}
    | {
        f"{name}_{end}_token": f"<|{word}_of_{name}|>"
        for name in ("image", "video")
        for end, word in (("start", "begin"), ("end", "end"))
    },
    "<|begin_of_image|><|image|><|end_of_image|>",
    "<|begin_of_video|><|video|><|end_of_video|>",
    "Glm5NextImageProcessorPil",
    {"patch_size": 4, "min_image_tokens": 4, "max_image_tokens": 100},
)

_TOWER = {"hidden_size": 48, "intermediate_size": 72, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2}
_QWEN = _TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 96, "num_position_embeddings": 36}
_DEEP = _QWEN | {"deepstack_visual_indexes": [0, 1]}
_GEMMA_4 = _SIGLIP | {
    "num_key_value_heads": 2,
    "head_dim": 24,
    "pooling_kernel_size": 2,
    "position_embedding_size": 200,
}
_MROPE = rope("default", mrope_section=[4, 2, 2])
_PARTIAL_MROPE = rope("default", partial_rotary_factor=0.5, mrope_section=[3, 3, 2])
_CASES = architectures.HYBRIDS | architectures.LARGE


def _text(name, **changes):
    case = _CASES[name]
    return case._replace(features=case.features | changes)


_LLAMA = architectures.Case("llama", {})
_GEMMA_3 = architectures.Case(
    "gemma3_text", {"sliding_window": 18, "layer_types": TWO_KINDS, "head_dim": 32}
)
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
FAMILIES = {
    "idefics3": Family(
        "idefics3", IDEFICS, _LLAMA, _SIGLIP | {"image_size": 24}, {"scale_factor": 2}
    ),
    "smolvlm": Family(
        "smolvlm", IDEFICS, _LLAMA, _SIGLIP | {"image_size": 24}, {"scale_factor": 3}
    ),
    "qwen3-vl": Family(
        "qwen3_vl",
        QWEN,
        architectures.Case("qwen3_vl_text", _MROPE, {"head_dim": 16, "num_hidden_layers": 3}),
        _DEEP,
    ),
    "qwen3-vl-moe": Family(
        "qwen3_vl_moe",
        QWEN,
        architectures.Case("qwen3_vl_moe_text", _MROPE, _EXPERTS | {"head_dim": 16}),
        _DEEP,
    ),
    "qwen3.5": Family("qwen3_5", QWEN, _text("qwen3.5", **_PARTIAL_MROPE), _QWEN),
    "qwen3.5-moe": Family("qwen3_5_moe", QWEN, _text("qwen3.5-moe", **_PARTIAL_MROPE), _QWEN),
    "gemma3": Family(
        "gemma3",
        GEMMA_3,
        _GEMMA_3,
        _SIGLIP | {"image_size": 40, "vision_use_head": False},
        {"mm_tokens_per_image": 25},
    ),
    "gemma4": Family(
        "gemma4", GEMMA_4, _text("gemma4", pad_token_id=0), _GEMMA_4 | {"use_clipped_linears": True}
    ),
    "gemma4-moe": Family(
        "gemma4",
        GEMMA_4,
        _text("gemma4-moe", pad_token_id=0, use_bidirectional_attention="vision"),
        _GEMMA_4 | {"standardize": True},
    ),
    "glm5-next": Family(
        "glm5_next",
        GLM,
        _text("glm5-next"),
        _TOWER
        | {
            "depth": 2,
            "num_heads": 2,
            "out_hidden_size": 96,
            "projection_intermediate_size": 80,
            "swiglu_limit": 1.0,
        },
    ),
}


def random_model(family):
    torch.manual_seed(0)
    ids = {f"{name}_id": id_ for id_, name in enumerate(family.kind.words, FIRST_WORD)}
    case = family.text
    own = (case.settings or {}) | case.features | {"vocab_size": VOCABULARY}
    own |= {"vocab_size_per_layer_input": VOCABULARY} if family.model_type == "gemma4" else {}
    text = models.tiny_config(case.kind, **own)
    outer = (
        {"tie_word_embeddings": getattr(text, "tie_word_embeddings", False), "pad_token_id": 0}
        | ids
        | (family.outer or {})
    )
    config = AutoConfig.for_model(
        family.model_type, text_config=text.to_dict(), vision_config=dict(family.vision), **outer
    )
    model = models.roughened(
        AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    )
    for name, tensor in model.state_dict().items():
        if re.search("vis(ion|ual)|connector|projector", name) and tensor.dim() > 1:
            tensor.normal_(std=0.5 if "pos" in name else 1.3 * tensor[0].numel() ** -0.5)
        elif not tensor.dim() and name.endswith(("_min", "_max")):
            tensor.uniform_(0.8, 1.6).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            tensor.normal_()
    return model.eval()


def save(family, folder, dtype=torch.float32):
    (model := random_model(family).to(dtype)).save_pretrained(folder)
    kind = family.kind
    template = TEMPLATE.replace("IMAGE", kind.image).replace("VIDEO", kind.video)
    models.save_tokenizer(folder, template=template, special=kind.words.values())
    getattr(transformers, kind.processor)(**kind.processing).save_pretrained(folder)
    return model


class Oracle:
    """transformers' own model, image processor and prompt text.

    Its video processors need torchvision, so frames must be of a size that they would not change.
    """

    def __init__(self, family, model, folder):
        self._family, self._model, self._words = family, model, family.kind.words
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._images = getattr(transformers, family.kind.processor).from_pretrained(folder)

    @torch.no_grad()
    def logprobs(self, parts, answer):
        """The prompt's ids, and the logprobs at each position of the answer."""
        pictures = [each for each in parts if not isinstance(each, str | list)]
        [frames] = [each for each in parts if isinstance(each, list)] or [[]]
        inputs = self._process(pictures)
        of_video = self._process_video(frames) if frames else {}
        prompt = self._tokenizer.encode(
            self._text(parts, inputs, of_video), add_special_tokens=False
        )
        ids = torch.tensor([prompt + answer[:-1]])
        if self._family.kind is IDEFICS and frames:  # It takes frames as more tiles.
            inputs = {
                "pixel_values": torch.cat([inputs["pixel_values"], of_video["pixel_values"]], 1)
            }
        else:
            inputs |= of_video
        inputs |= dict.fromkeys(
            ("mm_token_type_ids", "token_type_ids"), self._kinds(ids, len(prompt))
        )
        known = inspect.signature(self._model.forward).parameters
        inputs = {name: value for name, value in inputs.items() if name in known}
        logits = self._model(input_ids=ids, use_cache=False, **inputs).logits[0]
        return prompt, logits[len(prompt) - 1 :].log_softmax(-1)

    def _process(self, pictures, **options):
        options |= {"return_row_col_info": True} if self._family.kind is IDEFICS else {}
        return dict(self._images(pictures, return_tensors="pt", **options))

    def _process_video(self, frames):
        times = [index / FRAME_RATE for index in range(len(frames))]
        metadata = SimpleNamespace(
            fps=FRAME_RATE,
            timestamps=times,
            frames_indices=list(range(len(frames))),
            duration=len(frames) / FRAME_RATE,
        )
        found = {"video_metadata": [metadata]}
        if self._family.kind is IDEFICS:
            return found | self._process(
                frames, do_image_splitting=False, size={"longest_edge": 24}
            )
        if self._family.kind is GEMMA_4:
            own = self._process(frames, max_soft_tokens=70)
            return found | {
                "pixel_values_videos": own["pixel_values"],
                "video_position_ids": own["image_position_ids"],
                "num_frames_per_video": torch.tensor([len(frames)]),
                "num_soft_tokens_per_video": own["num_soft_tokens_per_image"],
            }
        pixels = np.stack(frames + frames[-1:] * (len(frames) % 2)) / 255
        pixels = torch.tensor((pixels - self._images.image_mean) / self._images.image_std).float()
        pairs, rows, columns = len(pixels) // 2, pixels.shape[1] // 4, pixels.shape[2] // 4
        split = pixels.view(pairs, 2, rows // 2, 2, 4, columns // 2, 2, 4, 3)
        patches = torch.einsum("ptrayqbxc->prqabctyx", split).flatten(0, 4).flatten(1)
        return found | {
            "pixel_values_videos": patches,
            "video_grid_thw": torch.tensor([[pairs, rows, columns]]),
        }

    def _text(self, parts, images, video):
        kinds = [
            "text" if isinstance(p, str) else "video" if isinstance(p, list) else "image"
            for p in parts
        ]
        content = [{"type": kind, "text": each} for kind, each in zip(kinds, parts, strict=True)]
        text = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
        )
        processor, numbers, kind = self._processor(), itertools.count(), self._family.kind
        image = re.escape(kind.image if kind is GEMMA_3 else self._words["image_token"])
        text = re.sub(image, lambda _: processor.replace_image_token(images, next(numbers)), text)
        marker = self._words["video_token"] if kind is GLM else kind.video
        return text.replace(marker, processor.replace_video_token(video, 0)) if video else text

    def _processor(self):
        """One that was not initialized, since that needs torchvision."""
        name = "qwen3_vl" if self._family.kind is QWEN else self._family.model_type
        module = importlib.import_module(f"transformers.models.{name}.processing_{name}")
        made = object.__new__(getattr(module, module.__all__[0]))
        words, count = (
            self._words,
            (24 // 4 // (self._family.outer or {}).get("scale_factor", 1)) ** 2,
        )
        vars(made).update(words, image_processor=self._images, video_processor=self._images)
        vars(made).update(image_seq_len=count, global_image_tag=words.get("global_image_token"))
        if self._family.kind is GEMMA_3:
            made.full_image_sequence = (
                f"\n\n{words['boi_token']}{words['image_token'] * 25}{words['eoi_token']}\n\n"
            )
        return made

    def _kinds(self, ids, length):
        """1 for an image's tokens, and 2 for a video's."""
        image, video = (
            self._tokenizer.convert_tokens_to_ids(self._words.get(f"{n}_token", "\0"))
            for n in ("image", "video")
        )
        return ((ids == image) + 2 * (ids == (video or -1))) * (torch.arange(ids.shape[1]) < length)
