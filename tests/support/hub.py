"""A model hub on loopback, for the real client."""

import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT, NEWER_COMMIT = "c" * 40, "d" * 40
FILES = {"config.json": b'{"model_type": "llama"}', "tokenizer.json": b" " * (2 << 20)}
SHARD = "model.safetensors-00001-of-00001.safetensors"  # As Qwen 3.5 names its own.
WEIGHTS = {"model.safetensors.index.json": json.dumps({"weight_map": {"a": SHARD}}).encode()}
WEIGHTS |= {SHARD: b"the weights"}
ON_HUB = FILES | WEIGHTS | {"consolidated.safetensors": b"the same again"}


class Hub(BaseHTTPRequestHandler):
    """As on the real one, a gated model is listed to anyone, and an unknown one is a 401."""

    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, model, verb, *rest = [*path.split("/"), "", ""]
        name = "/".join(rest[1:]).rstrip("/")
        if model == "busy":
            self.answer(503)
        elif model not in ("open", "gated", "mirrored"):
            self.answer(401, error="RepoNotFound")
        elif rest[0] == NEWER_COMMIT:
            self.answer(404)
        elif rest[0] not in ("", "main", COMMIT):
            self.answer(404, error="RevisionNotFound")
        elif verb == "resolve" and model == "gated":
            self.answer(401, error="GatedRepo")
        elif verb == "resolve" and name not in ON_HUB:
            self.answer(404, error="EntryNotFound")
        elif verb == "resolve" and (part := self.headers["Range"]):
            first, last = map(int, part.removeprefix("bytes=").split("-"))
            self.answer(206, ON_HUB[name][first : last + 1])
        elif verb == "resolve":
            self.answer(200, ON_HUB[name])
        else:
            tree = [{"type": "file", "path": n, "size": len(ON_HUB[n]), "oid": n} for n in ON_HUB]
            named = NEWER_COMMIT if model == "mirrored" else COMMIT
            about = {"id": model, "sha": named, "siblings": [{"rfilename": n} for n in ON_HUB]}
            self.answer(200, json.dumps(tree if verb == "tree" else about).encode())

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{len(body):040}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def environment(hub, home, offline="0"):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    variables |= {"HF_ENDPOINT": hub, "HF_HOME": str(home), "HF_HUB_OFFLINE": offline}
    return variables | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
