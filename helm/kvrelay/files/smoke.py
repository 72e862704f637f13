"""`helm test`: asks for an answer, and checks that its KV crossed from prefill to decode."""

import json
import os
import ssl
import sys
import urllib.request

url, mode, seconds = sys.argv[1:]
key = os.environ.get("KVRELAY_API_KEY", "").split(",")[0].strip()
tls = None
if url.startswith("https"):
    # Trust the gateway's own certificate, which may not have the Service's name.
    tls = ssl.create_default_context(cafile="/secrets/tls/tls.crt")
    tls.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    tls.check_hostname = False


def call(path, body=None):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(url + path, body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=int(seconds), context=tls) as response:
            return json.load(response)
    except OSError as error:
        refused = getattr(error, "code", None) in (401, 403)
        hint = "\nThe test needs an admin's key: see the value secrets.adminKey" * refused
        sys.exit(f"{url}{path}: {error} {getattr(error, 'read', str)()}{hint}")


def kv_bytes():
    return {worker["id"]: worker["kv_bytes_received"] for worker in call("/status")["workers"]}


before = kv_bytes()
answer = call("/v1/completions", {"prompt": "A relay race is", "max_tokens": 8, "ignore_eos": True})
print("The answer:", ascii(answer["choices"][0]["text"]))
if mode == "split" and not any(now > before.get(name, 0) for name, now in kv_bytes().items()):
    sys.exit("No KV reached a decode worker, so it computed the prompt itself: see kvrelay status")
