"""Run `medrobust verify` on a VNN-COMP instance list, and compare with the expected answers.

python -m benchmarks.competition instances.csv [--cap SECONDS] [--jobs N]
"""

import argparse
import csv
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("instances", type=Path, help="columns: onnx, vnnlib, timeout, expected")
    parser.add_argument("--cap", type=float, default=float("inf"), help="lower each time limit to this")
    parser.add_argument("--jobs", type=int, default=1, help="instances at once, sharing the cores")
    arguments = parser.parse_args()
    rows = list(csv.DictReader(arguments.instances.read_text().splitlines()))
    environment = os.environ | {"OMP_NUM_THREADS": str(max(1, os.cpu_count() // arguments.jobs))}

    def run(row):
        limit, started = min(arguments.cap, float(row["timeout"])), time.perf_counter()
        files = [str(arguments.instances.parent / row[column]) for column in ("onnx", "vnnlib")]
        command = [sys.executable, "-m", "medrobust", "verify", *files, "--timeout", str(limit)]
        word = subprocess.run(command, env=environment, capture_output=True, text=True).stdout.partition("\n")[0]
        seconds = time.perf_counter() - started
        answered = word in ("sat", "unsat")
        outcome = (
            "WRONG" if answered and word != row["expected"] else "solved" if answered and seconds <= limit else "open"
        )
        print(
            f"{outcome:6} {word or 'error':7} {seconds:6.1f} s  {Path(row['onnx']).stem}  {Path(row['vnnlib']).name}",
            flush=True,
        )
        return outcome

    with ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = list(pool.map(run, rows))
    print(f"{outcomes.count('solved')} of {len(rows)} solved, {outcomes.count('WRONG')} wrong")
    sys.exit("WRONG" in outcomes)


if __name__ == "__main__":
    main()
