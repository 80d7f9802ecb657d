"""Memory that threads have freed goes back to the system."""

import subprocess
import sys

# Each thread has an arena, and fills 16 MiB of it, as loading an adapter or a tokenizer does.
PROGRAM = """
import sys, threading, psutil
from lockstep.base import heap

def work():
    barrier.wait()
    pieces = [bytearray(b"x") * (1 << 20) for _ in range(16)]
    barrier.wait()

if sys.argv[1] == "limited":
    heap.limit_slack()
bytes(20_000_000)  # after this is freed, glibc would keep twice as much in each arena
barrier = threading.Barrier(4)
before = psutil.Process().memory_info().rss
threads = [threading.Thread(target=work) for _ in range(4)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
heap.trim()
print(psutil.Process().memory_info().rss - before >> 20)
"""


def test_an_arena_keeps_little():
    limited, usual = (
        int(subprocess.check_output([sys.executable, "-c", PROGRAM, x])) for x in ("limited", "not")
    )
    assert limited <= 4 * 4 + 1 < usual
