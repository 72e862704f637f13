"""The names that users' programs and files depend on. names.txt only ever grows."""

import inspect
import json
import re
from pathlib import Path

import click
import pytest
from prometheus_client.parser import text_string_to_metric_families

import kvrelay.client
from docs.generate import commands
from kvrelay_cli.http_client import call

LISTED = Path(__file__).with_name("names.txt").read_text().splitlines()
SCHEMA = Path(__file__).parents[2] / "helm/kvrelay/values.schema.json"


def flags(cluster):
    for name, command in commands():
        for option in command.params:
            choices = getattr(option.type, "choices", ())
            yield from (f"{name} {option.opts[0]} {each}".strip() for each in ("", *choices))


def routes(cluster):
    document = cluster.request("/openapi.json")[1]
    for path, methods in document["paths"].items():
        for method, about in methods.items():
            yield (route := f"{method.upper()} {path}")
            body = about.get("requestBody", {}).get("content", {}).get("application/json", {})
            yield from (f"{route} {name}" for name in keys_in(body.get("schema"), document, 1))


def status(cluster):
    cluster.complete([1] * 40, max_tokens=3)
    body = cluster.request("/status")[1]
    yield from body
    yield from (f"protocol.{name}" for name in body["protocol"])
    yield from (f"{kind}.{name}" for kind in ("workers", "pairs") for name in body[kind][0])


def metrics(cluster):
    cluster.complete([2] * 40, max_tokens=3)  # Labels show only once they have a value.
    cluster.wait_until_idle()
    for url in (f"{cluster.url}/metrics", *(each["metrics_url"] for each in cluster.workers())):
        with call(url) as response:
            page = response.read().decode()
        yield from re.findall(r"^# TYPE (?!process_)(\S+ \w+)", page, re.M)
        for family in text_string_to_metric_families(page):
            labels = {label for sample in family.samples for label in sample.labels} - {"le"}
            yield from (f"{family.name} by {label}" for label in labels)


def values(cluster):
    return keys_in(schema := json.loads(SCHEMA.read_text()), schema)


def client(cluster):
    for name in kvrelay.client.__all__:
        kind = getattr(kvrelay.client, name)
        yield name
        own = [
            each for each in getattr(kind, "__mro__", ()) if each.__module__.startswith("kvrelay")
        ]
        fields = (field for each in own for field in inspect.get_annotations(each))
        yield from (f"{name}.{field}" for field in fields if not field.startswith("_"))
        for member, value in (item for each in own for item in vars(each).items()):
            if member.startswith("_") and member != "__init__":
                continue
            yield f"{name}.{member}"
            parameters = inspect.signature(value).parameters if inspect.isfunction(value) else {}
            for place, each in enumerate(list(parameters.values())[1:]):
                by_place = each.kind is each.POSITIONAL_OR_KEYWORD
                yield f"{name}.{member} {each.name}" + f" at {place}" * by_place


def keys_in(schema, document, depth=9):
    """Each property of a JSON schema, as a dotted path."""
    if not (isinstance(schema, dict) and depth):
        return set()
    parts = [*schema.get("allOf", ()), *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    if reference := schema.get("$ref"):
        parts.append(document)
        for step in reference.split("/")[1:]:
            parts[-1] = parts[-1][step]
    found = {key for part in parts for key in keys_in(part, document, depth)}
    properties = schema.get("properties", {}) | {"*": schema.get("additionalProperties")}
    for name, inner in properties.items():
        found |= {f"{name}.{key}" for key in keys_in(inner, document, depth - 1)}
        found |= {name} if name != "*" else set()
    barred = [name for name, inner in properties.items() if inner is False]
    return {key for key in found if key.partition(".")[0] not in barred}


@pytest.mark.parametrize("find", [flags, routes, status, metrics, values, client])
def test_no_name_is_lost_and_none_is_unlisted(tiny, find):
    found = {f"{find.__name__}: {name}" for name in find(tiny)}
    listed = {line for line in LISTED if line.startswith(f"{find.__name__}: ")}
    assert not listed - found, "users depend on these"
    assert not found - listed, "add these to names.txt:\n" + "\n".join(sorted(found - listed))


def test_every_flag_has_its_help_and_default():
    for name, command in commands():
        for option in (each for each in command.params if isinstance(each, click.Option)):
            shown = option.get_help_record(click.Context(command))[1]
            assert re.match(r"[^\[]{10}", shown), (name, option.name)
            assert option.is_flag or "[default: " in shown, (name, option.name)
