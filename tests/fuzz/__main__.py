"""`make fuzz`: gives each parser damaged input, under a cap on memory and on time.

A parser may accept an input, or refuse it with its own kind of error. Anything else is a fault,
which is printed with the arguments that repeat it.
"""

import argparse
import contextlib
import logging
import random
import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import psutil

from tests.fuzz.mutation import mutated
from tests.fuzz.parsers import PARSERS

MOST_BYTES, MOST_CPU_SECONDS = 256 << 20, 4  # For one input.


class TooSlow(BaseException):
    """No parser catches it by mistake."""


def _too_slow(*_):
    raise TooSlow(f"it took over {MOST_CPU_SECONDS} CPU-seconds")


@contextlib.contextmanager
def capped():
    """Beyond the memory, an allocation raises MemoryError."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    most = psutil.Process().memory_info().vms + MOST_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
    signal.signal(signal.SIGPROF, _too_slow)
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, before)


def fuzz(name, parser, seeds):
    """Counts the outcomes. Of the faults at one place, only the first is printed."""
    for example in parser.examples:
        parser.parse(example)
    outcomes, places = Counter(), set()
    for seed in seeds:
        data = mutated(parser.examples, random.Random(seed))
        try:
            with capped():
                parser.parse(data)
            outcomes["accepted"] += 1
        except parser.refusal:
            outcomes["refused"] += 1
        except (Exception, TooSlow) as fault:
            outcomes["faults"] += 1
            if (place := tuple(traceback.extract_tb(fault.__traceback__)[-1])) not in places:
                places.add(place)
                print(f"{name} --seed {seed} --inputs 1: {data[:300]!r}")
                print("".join(traceback.format_exception(fault, limit=-4))[:2000])
    return outcomes


def main():
    logging.disable(logging.WARNING)  # The request readers name each unknown field.
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parsers", nargs="*", default=PARSERS, help=", ".join(PARSERS))
    options.add_argument("--inputs", type=int, default=5000, help="For each parser.")
    options.add_argument("--seed", type=int, default=0, help="That of the first input.")
    asked, faults = options.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        for name in asked.parsers:
            seeds = range(asked.seed, asked.seed + asked.inputs)
            outcomes = fuzz(name, PARSERS[name](Path(folder)), seeds)
            print(name, dict(outcomes), flush=True)
            faults += outcomes["faults"]
    sys.exit(f"{faults} faults" if faults else 0)


if __name__ == "__main__":
    main()
