"""Clocks and memory gauges."""

import gc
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
    """The peak resident memory of a fresh process, imports included. On a GPU, the peak of what is allocated there."""
    if torch.cuda.is_available():
        return with_gpu_peak(make_function, *arguments)[1]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak, make_function, arguments, calls).result() / 2**20


def with_gpu_peak(make_function, *arguments):
    """The function, warmed up, and its peak in MB. Its first call is left out, since cuDNN then tries every kernel."""
    gc.collect()
    before, function = torch.cuda.memory_allocated(), make_function(*arguments)
    function()
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):  # the engine captures its CUDA graph in these
        function()
    return function, (torch.cuda.max_memory_allocated() - before) / 2**20


def _peak(make_function, arguments, calls):
    function = make_function(*arguments)
    for _ in range(calls):
        function()
    # Not getrusage: its peak is inherited from the parent process.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def print_table(title, header, rows):
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
