import subprocess
import sys

TWO_SIGNALS = """
import signal, threading
from pmtl_lightning.sigterm import exiting_on_sigterm

start = threading.Thread.start

def interrupted(thread):
    print("started")
    threading.Thread.start = lambda thread: (print("started"), start(thread))
    signal.raise_signal(signal.SIGTERM)
    start(thread)

threading.Thread.start = interrupted
with exiting_on_sigterm():
    signal.raise_signal(signal.SIGTERM)
"""

IN_A_FINALIZER = """
import signal, time
from pmtl_lightning.sigterm import exiting_on_sigterm

class Garbage:
    def __del__(self):
        {finalizer}

with exiting_on_sigterm():
    try:
        Garbage()
        time.sleep({seconds})
        print("went on")
    finally:
        time.sleep(0.2)
        print("cleaned up")
"""


def outcome(script):
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    return ended.returncode, ended.stdout, ended.stderr


def test_a_second_sigterm_during_the_first_does_not_start_the_deadline_again():
    assert outcome(TWO_SIGNALS) == (143, "started\n", "")


def test_a_sigterm_that_lands_in_a_finalizer_still_stops_the_work_and_lets_it_clean_up():
    script = IN_A_FINALIZER.format(finalizer="signal.raise_signal(signal.SIGTERM)", seconds=10)
    assert outcome(script) == (143, "cleaned up\n", "")


def test_a_finalizers_own_error_is_still_shown():
    status, printed, errors = outcome(IN_A_FINALIZER.format(finalizer="1 / 0", seconds=0))
    assert (status, printed) == (0, "went on\ncleaned up\n")
    assert "ZeroDivisionError" in errors
