"""Whether a running cluster serves images, and whether its encode workers fit the others."""

from collections.abc import Iterator, Sequence

from kvrelay_cli.doctor.findings import Finding
from kvrelay_cli.kinds import Worker, describe, encoder_kinds_among, unusable_encoders


def check(workers: Sequence[Worker]) -> Iterator[Finding]:
    """Says nothing of a cluster in which no worker has a vision tower."""
    live = [worker for worker in workers if worker["state"] != "down"]
    caps = {worker["id"]: worker.get("max_image_tokens", 0) for worker in live}
    if not any(caps.values()):
        return
    if text_only := [name for name, cap in caps.items() if not cap]:
        text = f"they are refused, since there is no vision tower on {', '.join(text_only)}"
        yield Finding("FAIL", "images", text, "give all the same --model and --max-image-tokens")
    elif unusable := unusable_encoders(workers):
        fix = "unless a rollout is under way, give all the same --model and --revision"
        yield Finding("FAIL", "images", "; ".join(unusable), fix)
    elif len(kinds := encoder_kinds_among(workers)) > 1:
        text = f"the encode workers' embeddings differ: {'; '.join(describe(kinds))}"
        fix = "for equal answers, give them the same --model, --weights-dtype and kind of device"
        yield Finding("warn", "images", text, fix)
    else:
        ready = [w["id"] for w in live if (w["role"], w["state"]) == ("encode", "ready")]
        where = ", ".join(ready) or "the workers that compute prompts"
        text = f"each takes up to {min(caps.values()):,} tokens, and is encoded on {where}"
        yield Finding("ok", "images", text)
