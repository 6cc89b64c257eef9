"""Time every public call.

python examples/benchmarks/all_calls.py DATA_DIRECTORY --anchor mpnet --others minilm e5-small

The arguments are those of regressor.py. The other benchmarks generate their data.
"""

import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    if len(sys.argv) == 1:
        raise SystemExit(__doc__)
    # Separate processes keep one library's threads and caches from slowing the next.
    for script, *arguments in (
        ["regressor.py", *sys.argv[1:], "--speed"],
        ["scorers.py"],
        ["calibration.py"],
        ["estimator_calls.py"],
        ["encode.py"],
    ):
        print(f"\n## {script}\n", flush=True)
        subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments], check=True)
