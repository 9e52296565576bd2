import subprocess
import sys

TWO_SIGNALS = """
import signal, threading
from pmtl_lightning.sigterm import exiting_on_sigterm

start = threading.Timer.start

def interrupted(timer):
    print("started")
    threading.Timer.start = lambda timer: (print("started"), start(timer))
    signal.raise_signal(signal.SIGTERM)
    start(timer)

threading.Timer.start = interrupted
with exiting_on_sigterm():
    signal.raise_signal(signal.SIGTERM)
"""


def test_a_second_sigterm_during_the_first_does_not_start_the_deadline_again():
    ended = subprocess.run([sys.executable, "-c", TWO_SIGNALS], capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout, ended.stderr) == (143, "started\n", "")
