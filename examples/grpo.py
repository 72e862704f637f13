"""Trains a model to answer briefly with TRL's GRPO trainer, on rollouts from a kvrelay cluster.

    mkdir weights && kvrelay up --weights-root weights
    python examples/grpo.py --weights-root weights --steps 3

The cluster takes the new weights after each step, and serves the last ones afterwards. Two runs on
one machine end on the same bits, even if a worker dies in one of them.
"""

import os

# TRL reports each trainer to the Hub unless this is set before the Hub's client is imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"  # The warning that rollout_func may change.

import argparse
import hashlib
import json
import secrets
import shutil
import time
import urllib.request
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, PreTrainedModel, PrinterCallback, TrainerCallback
from transformers.utils.logging import disable_progress_bar
from trl import GRPOConfig, GRPOTrainer

THINGS = ["a cat", "the sea", "rain", "a train", "bread", "the moon", "a violin", "snow"]
PROMPTS_PER_STEP, GROUP_SIZE, MAX_TOKENS = 2, 4, 12
WANTED_CHARACTERS = 20

Chat = list[dict[str, str]]


def task() -> Dataset:
    """The short system message takes the place of the template's longer one."""
    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": f"Describe {thing}."}] for thing in THINGS]
    return Dataset.from_dict({"prompt": chats})


def brevity(completions: list[Chat], **_: Any) -> list[float]:
    return [-abs(len(reply["content"]) / WANTED_CHARACTERS - 1) for [reply] in completions]


class Cluster(TrainerCallback):
    """Gives the trainer its rollouts, and the cluster the trainer's weights."""

    def __init__(self, url: str, root: Path) -> None:
        self.url, self.root = url.rstrip("/"), root
        self.run = f"grpo-{secrets.token_hex(4)}"  # An earlier run's folder may still be served.
        self.version = ""
        self.update_seconds = 0.0

    @property
    def folder(self) -> Path:
        return self.root / self.version

    def post(self, path: str, body: dict[str, Any]) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        try:
            with urllib.request.urlopen(request) as response:
                return json.load(response)
        except URLError as error:
            reason = error.read().decode() if isinstance(error, HTTPError) else error.reason
            raise SystemExit(f"{request.full_url}: {reason}") from error

    def rollouts(self, prompts: list[Chat], trainer: GRPOTrainer) -> dict[str, Any]:
        """TRL passes each prompt GROUP_SIZE times in a row, and wants a completion for each."""
        prompt_ids = trainer.processing_class.apply_chat_template(
            prompts, add_generation_prompt=True, return_dict=False
        )
        body = {
            "prompt": prompt_ids[::GROUP_SIZE],
            "n": GROUP_SIZE,
            "seed": trainer.state.global_step,
            "max_tokens": MAX_TOKENS,
            "temperature": trainer.args.temperature,
            # The loss assumes plain sampling, whatever the model's generation config asks for.
            "top_p": 1,
            "top_k": 0,
            "min_p": 0,
            "repetition_penalty": 1,
            "logprobs": 0,
            "logprobs_mode": "processed_logprobs",
            "return_token_ids": True,
        }
        answer = self.post("/v1/completions", body)
        if (version := answer.get("weight_version")) != self.version:
            raise SystemExit(f"the rollouts are from the weights {version}, not {self.version}")
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [choice["token_ids"] for choice in answer["choices"]],
            "logprobs": [choice["logprobs"]["token_logprobs"] for choice in answer["choices"]],
        }

    def publish(self, model: PreTrainedModel, step: int) -> None:
        """The newest folder stays, since a worker that restarts loads it."""
        previous, self.version = self.version, f"{self.run}-step-{step}"
        model.save_pretrained(self.folder)
        began = time.monotonic()
        body = {"model_path": self.version, "weight_version": self.version}
        self.post("/update_weights_from_disk", body)  # A relative path starts at the root.
        self.update_seconds = time.monotonic() - began
        if previous:
            shutil.rmtree(self.root / previous)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.publish(given["model"], 0)  # In place of whatever an earlier run left it serving.

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self.publish(given["model"], state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if "reward" in (logs := given["logs"]):
            print(
                f"step {state.global_step}: reward {logs['reward']:.3f}, "
                f"gradient norm {logs['grad_norm']:.3f}, update {self.update_seconds:.2f} s",
                flush=True,
            )


def digest(model: PreTrainedModel) -> str:
    hashed = hashlib.sha256()
    for parameter in model.parameters():
        hashed.update(parameter.detach().numpy().tobytes())
    return hashed.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the gateway's address")
    parser.add_argument("--weights-root", type=Path, required=True, help="as the cluster has it")
    parser.add_argument("--steps", type=int, default=3, help="how many optimizer steps to take")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="as the cluster has it"
    )
    flags = parser.parse_args()
    if flags.steps < 1:
        parser.error("--steps must be at least 1")

    disable_progress_bar()
    cluster = Cluster(flags.url, flags.weights_root)
    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    config = GRPOConfig(
        output_dir=str(flags.weights_root),
        max_steps=flags.steps,
        per_device_train_batch_size=PROMPTS_PER_STEP * GROUP_SIZE,
        num_generations=GROUP_SIZE,
        max_completion_length=MAX_TOKENS,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        seed=0,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model,
        reward_funcs=brevity,
        args=config,
        train_dataset=task(),
        rollout_func=cluster.rollouts,
        callbacks=[cluster],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    print(f"weights: {cluster.folder}\ndigest: {digest(model)}")


if __name__ == "__main__":
    main()
