"""What a model needs, from its config, its tokenizer and the headers of its tensors."""

import math
from collections.abc import Iterator

from kvrelay.cache.specs import Capacity
from kvrelay.distributed.rank import Rank
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.sizing import GPU_CHUNK_TOKENS, GPU_SHARE
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.loaders import NativeLoader
from kvrelay.loader.source import DTYPE_NAMES
from kvrelay.media.format import FAMILIES
from kvrelay.runtime.errors import StartupError
from kvrelay_cli.doctor.findings import DoctorSettings, Finding
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.tokenizer import Tokenizer


def describe(
    settings: DoctorSettings, files: Checkpoint, profile: MemoryProfile
) -> Iterator[Finding]:
    kind, native = files.text_config["model_type"], isinstance(profile.loader, NativeLoader)
    weights = f"{_size(profile.weights_bytes)} of weights" + " on this host" * (settings.nnodes > 1)
    if native:
        yield Finding("ok", "model", f"{kind} is served, with {weights}")
    else:
        text = (
            f"{kind} runs on transformers' own code if a trial at the start passes, with {weights}"
        )
        yield Finding("warn", "model", text)
    yield Finding("ok", "context", _cache_needs(profile))
    yield _tools(files)
    yield _vision(settings, files, profile)
    if native:
        yield _devices(settings, profile)


def _cache_needs(profile: MemoryProfile) -> str:
    layout = profile.layout
    each, windows = (
        layout.block_bytes // layout.block_size,
        [spec.window for spec in profile.groups],
    )
    text = f"{each * windows.count(0):,} bytes of {DTYPE_NAMES[layout.dtype]} KV for each token"
    text += f", up to {profile.shape.context:,}"
    if fixed := each * sum(windows) + profile.state_blocks * layout.block_bytes:
        text += f", and {_size(fixed)} of windows and state for each stream"
    return text


def _tools(files: Checkpoint) -> Finding:
    try:
        tokenizer = Tokenizer(files)
        if not tokenizer.loaded.chat_template:
            return Finding("skip", "tools", "it has no chat template (--chat-template)")
        own = ChatTemplate(tokenizer, GatewaySettings()).own_tool_format
    except StartupError as error:
        return Finding("FAIL", "tools", str(error), "correct --model")
    if own:
        return Finding("ok", "tools", f"its template calls them in the {own} format")
    text = (
        "its template has no format that kvrelay reads, so it is asked for calls in the hermes one"
    )
    return Finding("ok", "tools", text)


def _vision(settings: DoctorSettings, files: Checkpoint, profile: MemoryProfile) -> Finding:
    if tower := profile.loader.tower:
        served = (
            "images and video are" if "video" in tower.format.markers else "images but no video are"
        )
        text = f"{served} served, by a tower with {_size(tower.weights_bytes)} of weights"
        return Finding("ok", "vision", text)
    kind = files.config["model_type"]
    if not files.config.get("vision_config"):
        return Finding("skip", "vision", f"{settings.model} takes only text")
    if not settings.max_image_tokens:
        return Finding("skip", "vision", "only text is served, since --max-image-tokens is 0")
    if kind in FAMILIES:
        text = "only text is served, since the checkpoint lacks its tower or its image processor"
        return Finding("warn", "vision", text, "for images, use a checkpoint that has both")
    text = f"only text is served, since kvrelay lacks the tower of {kind}"
    return Finding("warn", "vision", text, f"for images, use one of {', '.join(FAMILIES)}")


def _devices(settings: DoctorSettings, profile: MemoryProfile) -> Finding:
    """The fewest ranks of which the last, whose shares are the largest, fits."""
    context, size = settings.max_model_len or profile.shape.context, settings.device_gib
    sizes = settings.block_size, context, 1, settings.chunk_tokens or GPU_CHUNK_TOKENS
    one_context = Capacity(0, *sizes, profile.groups, profile.state_blocks)
    blocks = one_context.blocks_needed(context)
    room = min(GPU_SHARE * size * 2**30, size * 2**30 - profile.gpu_working_bytes(context))
    if tower := profile.loader.tower:  # A worker keeps room for it, even beside encode workers.
        room -= tower.weights_bytes + tower.working_bytes
    least = math.ceil(profile.loader.size(Rank()).bytes / room) if room > 0 else math.inf
    for count in (n for n in range(1, profile.shape.query_heads + 1) if n >= least):
        rank = Rank(count - 1, count)
        if profile.loader.size(rank).bytes + blocks * profile.block_bytes(rank) <= room:
            text = f"{count} of {size:g} GiB hold it with a context of {context:,}"
            return Finding("ok", "devices", text + f" (--tensor-parallel {count})" * (count > 1))
    text = f"no number of {size:g} GiB holds it with a context of {context:,}"
    return Finding("warn", "devices", text, "lower --max-model-len, or try --kv-dtype fp8")


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
