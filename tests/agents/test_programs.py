"""The real coding agents edit a file through a split cluster, set up as docs/agents.md says.

Each runs with a new home folder, in a network namespace that holds only the cluster.
"""

import contextlib
import itertools
import json
import os
import re
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from tests.agents import checkpoint
from tests.agents.checkpoint import hermes_call, xml_call
from tests.chaos.network import can_make_namespaces
from tests.helm.control_plane import inside
from tests.support import templates
from tests.support.fleet import Fleet
from tests.support.replies import Replies

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/agents.md").read_text()
# No install script is run, so these are the binaries themselves, in each platform's package.
BINARIES = {
    "claude": "@anthropic-ai/claude-code-linux-*/claude",
    "codex": "@openai/codex-linux-*/vendor/*/bin/codex",
    "opencode": "opencode-linux-*/bin/opencode",
}
NO_TELEMETRY_OR_DOWNLOADS = (
    "DO_NOT_TRACK",
    "DISABLE_TELEMETRY",
    "DISABLE_AUTOUPDATER",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC",
    "OPENCODE_DISABLE_MODELS_FETCH",
    "OPENCODE_DISABLE_AUTOUPDATE",
)
KEY, BLOCK_SIZE = "the-key", 16

TASK, NOTE = "Do what todo.txt asks.", "Translate the greeting in greet.py."
OLD, NEW = '    return "Hello, " + name', '    # <"Grüß"> & \\n\n    return "Hallo, " + name'
SOURCE = "def greet(name):\n{}\n"
THOUGHT, EDITING, DONE = "The note comes first.", "I will change one line.", "It is in German now."
QUESTION, ANSWER = "Which file did you change?", "Only greet.py has changed."
PATCH = "*** Begin Patch\n*** Update File: greet.py\n@@\n-{}\n+{}\n*** End Patch\n".format(
    OLD, NEW.replace("\n", "\n+")
)


class IsolatedFleet(Fleet):
    """Its services join the network namespace of the thread that starts them."""

    def _add(self, name, command, **placement):
        namespace = f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"
        super()._add(name, command, namespace=namespace, **placement)


class Agent:
    def __init__(self, binary, fleet, folder):
        self._binary, self._fleet = binary, fleet
        self.home, self.work = folder / "home", folder / "work"
        self.home.mkdir()
        self.work.mkdir()
        (self.work / "todo.txt").write_text(f"{NOTE}\n")
        (self.work / "greet.py").write_text(SOURCE.format(OLD))

    def configure(self, heading):
        """Writes each file that this section of the page gives, at the top of what is there."""
        [section] = re.findall(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", PAGE, re.M | re.S)
        for name, text in re.findall(r"`~/(\S+)`:\n\n```\w+\n(.*?)```", section, re.S):
            text = text.replace("http://127.0.0.1:8000", self._fleet.client.url)
            (file := self.home / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(
                text.replace("unused", KEY) + (file.read_text() if file.exists() else "")
            )

    def run(self, *arguments):
        """Returns what it printed for its user."""
        env = {"HOME": self.home, "TMPDIR": self.home, "PATH": os.defpath}
        out = self.home / "printed"
        with out.open("w") as printed:
            process = subprocess.Popen(
                [self._binary, *arguments],
                cwd=self.work,
                env=env | dict.fromkeys(NO_TELEMETRY_OR_DOWNLOADS, "1"),
                stdin=subprocess.DEVNULL,
                stdout=printed,
                start_new_session=True,
            )
        try:
            assert process.wait(300) == 0, out.read_text()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return out.read_text()

    def does_the_task(self, read, edit, start, resume):
        """Four turns for the task, and one for a question to a new process of the program."""
        replies = Replies(self._fleet.folder)
        replies.script(
            {
                "": "Nothing was asked.",
                TASK: f"<think>{THOUGHT}</think>" + read(self.work / "todo.txt"),
                NOTE: read(self.work / "greet.py"),
                "def greet(name):": EDITING + edit,
                EDITING: DONE,
                QUESTION: ANSWER,
            }
        )
        assert DONE in self.run(*start, TASK)
        assert (self.work / "greet.py").read_text() == SOURCE.format(NEW)
        assert ANSWER in self.run(*resume, QUESTION)

        # A request for the conversation's title has no tools, and is not a turn.
        turns = [each for each in replies.prompts() if "<|turn|>tools" in each.text]
        assert len(turns) == 5
        assert f"<think>{THOUGHT}</think>" in turns[1].text
        shares = [min(now.cached / old.tokens, 1) for old, now in itertools.pairwise(turns)]
        print("prompts", [each.tokens for each in turns], "cached", [f"{s:.1%}" for s in shares])
        assert min(shares) >= 0.9
        # The program's own prompt is most of each, and alone would give that share.
        assert all(old.tokens - now.cached < BLOCK_SIZE for old, now in itertools.pairwise(turns))
        assert self._fleet.client.total("prompt_tokens_computed", "prefill") >= turns[0].tokens - 1
        return turns


@pytest.fixture
def agent(tmp_path):
    """Starts a cluster for the named program, and moves the test into its namespace."""
    if os.geteuid() or not can_make_namespaces():
        pytest.skip("needs root and iproute2, to make a network namespace")

    def start(program, template=templates.HERMES):
        found = sorted((ROOT / "build/tools/agents/node_modules").glob(BINARIES[program]))
        if not found:
            pytest.skip(f"needs {program}, which `make test-all` installs if there is npm")
        fleet = stack.enter_context(IsolatedFleet(checkpoint.save(tmp_path / "model", template)))
        stack.enter_context(inside())
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        for name in ("prefill0", "decode0"):
            fleet.add_worker(name, f"--kv-tokens {2 * checkpoint.CONTEXT}")
        [flags] = re.findall(r"^kvrelay up --model NAME_OR_DIR (.*)", PAGE, re.M)
        fleet.client = fleet.add_gateway(flags=f"{flags} --api-key {KEY}", api_key=KEY)
        stack.callback(lambda: print(fleet["gateway"].output()[-3000:]))
        return Agent(found[0], fleet, tmp_path)

    with contextlib.ExitStack() as stack:
        yield start


def claude_does_the_task(claude, call):
    file = str(claude.work / "greet.py")
    options = ["--permission-mode", "acceptEdits", "--print"]
    return claude.does_the_task(
        lambda path: call("Read", file_path=str(path), limit=20),
        call("Edit", file_path=file, old_string=OLD, new_string=NEW, replace_all=False),
        options,
        ["--continue", *options],
    )


def test_claude_code_with_calls_in_xml_and_a_search_for_a_tool(agent):
    (claude := agent("claude", checkpoint.XML)).configure("Claude Code")

    def call(name, **arguments):
        searches = arguments["file_path"].endswith("todo.txt")
        search = xml_call("ToolSearch", query="select:WebFetch", max_results=1) + "\n"
        return search * searches + xml_call(name, **arguments)

    turns = claude_does_the_task(claude, call)
    assert not any("x-anthropic-billing-header" in each.text for each in turns)
    assert ['"name": "WebFetch"' in each.text for each in turns] == [False] + [True] * 4


def test_claude_code_that_is_told_only_the_address_and_key(agent):
    """It asks for its own default model, with that model's options, and with tool search."""
    (claude := agent("claude")).configure("Claude Code")
    env = json.loads((file := claude.home / ".claude/settings.json").read_text())["env"]
    kept = {name: env[name] for name in ("ANTHROPIC_BASE_URL", "ANTHROPIC_AUTH_TOKEN")}
    file.write_text(json.dumps({"env": kept}))
    claude_does_the_task(claude, hermes_call)


def codex_does_the_task(codex, edit):
    options = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    return codex.does_the_task(
        lambda path: hermes_call("exec_command", cmd=f"cat {path.name}", login=False),
        edit,
        options,
        [*options, "resume", "--last"],
    )


def test_codex(agent):
    (codex := agent("codex")).configure("Codex")
    command = f"apply_patch <<'END'\n{PATCH}END\n"
    codex_does_the_task(codex, hermes_call("exec_command", cmd=command, login=False))


def test_codex_with_its_custom_tool(agent):
    (codex := agent("codex")).configure("Codex")
    codex.configure("The patch tool")
    codex_does_the_task(codex, hermes_call("apply_patch", input=PATCH))


def test_opencode(agent):
    (opencode := agent("opencode")).configure("opencode")
    file = str(opencode.work / "greet.py")
    opencode.does_the_task(
        lambda path: hermes_call("read", filePath=str(path), limit=20),
        hermes_call("edit", filePath=file, oldString=OLD, newString=NEW),
        ["run"],
        ["run", "--continue"],
    )
