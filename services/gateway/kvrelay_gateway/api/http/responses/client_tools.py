"""OpenAI's built-in tools that the client runs, as functions that any model can call.

A tool of type T has calls of type T_call, and results of type T_call_output.
"""

from typing import Literal, NamedTuple

from kvrelay_gateway.api.http.writer import Json

ClientToolType = Literal["shell", "local_shell", "apply_patch"]


class ClientTool(NamedTuple):
    description: str
    required: Json
    optional: Json
    arguments_field: str = "action"
    """The field of a call that holds its arguments."""
    constants: Json | None = None
    """What that field must have besides."""

    def takes(self, arguments: Json) -> bool:
        """Whether the required arguments are there, each as a text or a list as it should be."""
        kinds = {name: list if "items" in each else str for name, each in self.required.items()}
        return all(isinstance(arguments.get(name), kind) for name, kind in kinds.items())

    def function(self, name: str) -> Json:
        listed = {"properties": self.required | self.optional, "required": list(self.required)}
        parameters = {"type": "object", **listed}
        return {"name": name, "description": self.description, "parameters": parameters}


_TEXT, _INTEGER = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT}

CLIENT_TOOLS: dict[str, ClientTool] = {
    "shell": ClientTool(
        "Runs shell commands, one after another.",
        {"commands": _TEXTS},
        {"timeout_ms": _INTEGER, "max_output_length": _INTEGER},
    ),
    "local_shell": ClientTool(
        "Runs a program. The command is its name and then its arguments.",
        {"command": _TEXTS},
        {"working_directory": _TEXT, "timeout_ms": _INTEGER},
        constants={"type": "exec", "env": {}},
    ),
    "apply_patch": ClientTool(
        "Creates, changes or deletes a file. In the diff, a line begins with + if it is added, "
        "with - if it is removed, and with a space if it stays. Each change begins with a line @@.",
        {"type": _TEXT | {"enum": ["create_file", "update_file", "delete_file"]}, "path": _TEXT},
        {"diff": _TEXT},
        arguments_field="operation",
    ),
}
