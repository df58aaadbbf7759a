import subprocess
import sys

# In a process of its own, whose highest mark so far is low. Building the bytes holds the interpreter's lock.
SPIKE = """
from llmc.compiler.progress import Progress
from llmc.exporter.monitor import Monitor
from llmc.exporter.planning.machine import resident_memory

with Monitor(Progress()) as monitor:
    before = resident_memory()
    with monitor.task("Spike"):
        len(b"x" * before)
    print((monitor.peak - before) / before)
"""


def test_a_peak_between_two_samples_is_counted():
    assert float(subprocess.run([sys.executable, "-c", SPIKE], capture_output=True, check=True).stdout) > 0.9
