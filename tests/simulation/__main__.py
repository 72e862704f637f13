"""python -m tests.simulation COUNT [FIRST_SEED]"""

import logging
import sys
from collections import Counter

from tests.simulation.world import simulate

logging.disable()
count, first = int(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
endings = Counter()
for start in range(first, first + count, 20_000):
    stop = min(start + 20_000, first + count)
    endings += simulate(range(start, stop))
    print(f"{stop - first} schedules passed; requests: {dict(endings)}", flush=True)
