"""An update of the weights beside a restart on new ones, of a gateway and two workers."""

import argparse
import statistics
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cluster import up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as root:

        def saved(name):
            """No worker has packed these before."""
            for parameter in model.parameters():
                parameter.data += 1e-3 * torch.randn_like(parameter)
            for part in (model, AutoTokenizer.from_pretrained(options.model)):
                part.save_pretrained(f"{root}/{name}")
            return f"{root}/{name}"

        env, ratios = {"KVRELAY_WEIGHTS_ROOT": root, "KVRELAY_WEIGHTS_CACHE": f"{root}/packed"}, []
        for number in range(options.rounds):
            first, second = saved(f"{number}a"), saved(f"{number}b")
            began = time.monotonic()
            with up(first, env=env) as client:
                restart, began = time.monotonic() - began, time.monotonic()
                assert client.request("/update_weights_from_disk", {"model_path": second})[0] == 200
                client.complete([1], max_tokens=2)
                update = time.monotonic() - began
            ratios.append(update / restart)
            print(f"restart {restart:.1f} s, update {update:.2f} s: {ratios[-1]:.2f}", flush=True)
        print(f"median {statistics.median(ratios):.2f}")


if __name__ == "__main__":
    main()
