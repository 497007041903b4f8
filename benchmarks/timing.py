"""Clocks and memory gauges."""

import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch


def seconds(function):
    def now():
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    started = now()
    function()
    return now() - started


def race(functions, rounds, warm_up=2):
    """Median seconds of each. They take turns, so that a busy spell on the machine falls on all alike."""
    for function in functions:
        for _ in range(warm_up):
            function()
    times = [[seconds(function) for function in functions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def peak_megabytes(make_function, *arguments, calls=2):
    """In a fresh process: the GPU's peak allocation, or else the peak resident memory, imports included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, make_function, arguments, calls).result() / 2**20


def _peak(make_function, arguments, calls):
    function = make_function(*arguments)
    for _ in range(calls):
        function()
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    # Not getrusage: its peak is inherited from the parent process.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def print_table(title, header, rows):
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
