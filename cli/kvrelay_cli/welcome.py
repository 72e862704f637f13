"""What `kvrelay up` prints once the cluster is ready."""

import json
import shlex
import time
from collections.abc import Callable
from http.client import HTTPResponse

import click

from kvrelay_cli.http_client import error_of

BAR_WIDTH = 40


def ask(call: Callable[..., HTTPResponse], url: str, question: str) -> None:
    """Streams one answer to the terminal, then its timing."""
    body = {
        "messages": [{"role": "user", "content": question}],
        "max_tokens": 100,
        "temperature": 0,
        "stream": True,
        "return_timing": True,
    }
    click.secho(f"\n> {question}", bold=True)
    asked = time.perf_counter()
    arrivals, stages = [], []
    try:
        with call(f"{url}/v1/chat/completions", body, timeout=600) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise OSError(event["error"]["message"])
                    stages += event.get("timing", {}).get("stages", ())
                    arrivals.append(time.perf_counter())
                    click.echo(event["choices"][0]["delta"]["content"] or "", nl=False)
    except OSError as error:
        click.echo(f"\nThe question failed: {error_of(error)['message']}", err=True)
        return
    timing = f"TTFT {1000 * (arrivals[0] - asked):.0f} ms"
    if len(arrivals) > 1:
        timing += f", then {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.0f} tokens/s"
    click.secho(f"\n\n{timing}", fg="green")
    _show_waterfall({stage["name"]: stage["ms"] for stage in stages})


def _show_waterfall(stages: dict[str, float]) -> None:
    total, elapsed = sum(stages.values()), 0.0
    for name, ms in stages.items():
        start = min(round(BAR_WIDTH * elapsed / total), BAR_WIDTH - 1)
        elapsed += ms
        bar = "#" * max(round(BAR_WIDTH * elapsed / total) - start, 1)
        click.echo(f"  {name:<12}{ms:7.1f} ms  {' ' * start}{bar}")


def show_usage(url: str, grpc_address: str, model: str, keyed: bool) -> None:
    key = ' -H "Authorization: Bearer $KEY"' if keyed else ""
    plain = " -plaintext" if url.startswith("http:") else ""
    chat = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    generate = {"prompt": "Once upon a time", "options": {"max_tokens": 16}}
    click.echo(
        f"\nkvrelay is ready. Call it with any OpenAI client at {url}/v1, or:\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(chat))}\n\n"
        f"  grpcurl{plain}{key} -d {shlex.quote(json.dumps(generate))} \\\n"
        f"    {grpc_address} kvrelay.v1.Inference/Generate\n\n"
        f"  kvrelay chat --address {grpc_address}{'' if plain else ' --tls'}\n\n"
        "Ctrl-C stops it."
    )
