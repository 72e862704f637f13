"""Serves OpenVINO GenAI, which has no server of its own, to the benchmarks' load generator.

Run this file with the Python that has `openvino-genai` and `aiohttp`, and give it an exported model
and a port. It takes prompts as ids, and streams ids, so it spends nothing on text.
"""

import argparse
import asyncio
import itertools
import json
import queue
import threading

import numpy as np
import openvino
import openvino_genai as genai
from aiohttp import web


class Engine(threading.Thread):
    """Only this thread touches the pipeline."""

    def __init__(self, options, loop):
        super().__init__(daemon=True)
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.max_num_batched_tokens = 2, options.chunk_tokens
        self._pipeline = genai.ContinuousBatchingPipeline(options.model, scheduler, "CPU")
        self._loop, self._numbers = loop, itertools.count()
        self.arrivals = queue.SimpleQueue()

    def run(self):
        running = []
        while True:
            while not (running and self.arrivals.empty()):
                running.append(self._add(*self.arrivals.get()))
            self._pipeline.step()
            running = [each for each in running if self._deliver(*each)]

    def _add(self, prompt, count, tokens, gone):
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        ids = openvino.Tensor(np.array([prompt], np.int64))
        return self._pipeline.add_request(next(self._numbers), ids, config), tokens, gone

    def _deliver(self, handle, tokens, gone):
        """Returns whether the request goes on."""
        while handle.can_read():
            for output in handle.read().values():
                for token in output.generated_ids:
                    self._loop.call_soon_threadsafe(tokens.put_nowait, token)
        if gone.is_set():
            handle.cancel()
        return handle.get_status() == genai.GenerationStatus.RUNNING


async def application(options):
    async def models(_):
        return web.json_response({"data": [{"id": "openvino"}]})

    async def complete(request):
        async def send(**event):
            await response.write(f"data: {json.dumps(event)}\n\n".encode())

        asked, response = await request.json(), web.StreamResponse()
        prompt, count = asked["prompt"], asked["max_tokens"]
        engine.arrivals.put((prompt, count, tokens := asyncio.Queue(), gone := threading.Event()))
        try:
            await response.prepare(request)
            for _ in range(count):
                await send(choices=[{"text": f" {await tokens.get()}"}])
            usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
            await send(choices=[{"text": "", "finish_reason": "length"}], usage=usage)
        finally:
            gone.set()
        return response

    (engine := Engine(options, asyncio.get_running_loop())).start()
    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", complete)])
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("port", type=int)
    parser.add_argument("--chunk-tokens", type=int, default=256)
    given = parser.parse_args()
    web.run_app(application(given), host="127.0.0.1", port=given.port, handler_cancellation=True)
