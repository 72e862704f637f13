"""Reads the YAML files that operators write. No message quotes a value, since it may be a key."""

import re
from typing import Any

import yaml
from yaml.composer import Composer

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_text


class _NoRepeats(Composer):
    """PyYAML would keep only the last of two fields with one name."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[str]()
        for name in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if name.value in seen:
                raise _mistake("a field is given twice", name)
            seen.add(name.value)
        return node


class _TypedLoader(_NoRepeats, yaml.SafeLoader):
    pass


class _TextLoader(_NoRepeats, yaml.BaseLoader):
    def construct_scalar(self, node: Any) -> Any:
        if node.tag.startswith("!"):  # The tag would be dropped, so `!env KEY` would read as KEY.
            raise _mistake("a value begins with !, and no tag is supported", node)
        is_null = node.style is None and node.value in ("~", "null", "Null", "NULL")
        return "" if is_null else super().construct_scalar(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        fields = super().construct_mapping(node, deep)
        merged = fields.pop("<<", [])  # As in `<<: *defaults`.
        for defaults in merged if isinstance(merged, list) else [merged]:
            fields = dict(defaults) | fields
        return fields


def read_yaml(path: str, flag: str, *, as_text: bool = False) -> Any:
    """`flag` names the file in errors.

    With `as_text`, a value such as 0123 or no stays the text that was written, and null is "".
    """
    text = read_text(path, flag).replace("\xa0", " ")  # Text from a web page has no-break spaces.
    try:
        return yaml.load(text, _TextLoader if as_text else _TypedLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r" '[^']{3,}'", "", str(error.problem))
        raise StartupError(f"{flag} {path} is not valid YAML at line {line}: {problem}") from None
    except Exception:  # For a bad escape, number or date, PyYAML lets any kind of error through.
        raise StartupError(f"{flag} {path} is not valid YAML") from None


def _mistake(problem: str, node: yaml.Node) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)
