"""Compiles, checks and times the contenders of one case."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import math
import pathlib
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
from filelock import FileLock

import fusion
from benchmarks import cases, pool
from benchmarks.cases import Case, Contender, Task
from benchmarks.pool import Record
from benchmarks.results import BASELINE, OURS
from fusion import oracle, stopwatch, targets


def environment(task: Task) -> str:
    device = jax.local_devices()[0].device_kind
    backend = "" if task.backend == "auto" else f', `backend="{task.backend}"`'
    return f"{device}, JAX {jax.__version__}, size {task.size}{backend}"


def compile_under(lowered: jax.stages.Lowered, options: Any) -> jax.stages.Compiled | None:
    """The compiled program, or `None` if this version of XLA lacks one of the options."""
    try:
        return lowered.compile(compiler_options=options)
    except jax.errors.JaxRuntimeError as error:
        if "No such compile option" in str(error):
            return None
        raise


@contextlib.contextmanager
def _failure_into(entry: Record) -> Iterator[None]:
    try:
        yield
    except Exception:  # Reported with the results: the other contenders still count.
        entry["error"] = traceback.format_exc()[-1500:]


def _bytes(tree: Any) -> int:
    """Counts a 4-bit element as half a byte, as a GPU stores it."""
    key = jax.dtypes.prng_key
    leaves = [x for x in jax.tree.leaves(tree) if not jax.dtypes.issubdtype(x.dtype, key)]
    return sum(math.prod(x.shape) * jax.dtypes.itemsize_bits(x.dtype) for x in leaves) // 8


def _choices(fn: Callable[..., Any], args: tuple, backend: str) -> Record:
    report = fusion.explain(fn, *args, backend=backend)
    fusions = [
        {"name": f.name, "backend": f.backend, "config": str(f.config), "expected": f.seconds}
        for f in report.fusions
    ]
    return {"fusions": fusions, "declined": [str(reason) for reason in report.declined]}


def _compile(task: Task, contender: Contender, args: tuple, entry: Record) -> Any:
    """The program, or `None` if it is skipped. What is known of it so far goes into `entry`."""
    fn = contender.fn
    if contender.fuse:
        fn = fusion.fuse(fn, backend=task.backend, interpret=targets.present() is None)
    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", fusion.KernelBuildWarning)
        program = compile_under(jax.jit(fn).lower(*args), contender.options)
    if unbuilt := [str(w.message)[:600] for w in caught if w.category is fusion.KernelBuildWarning]:
        entry["unbuilt"] = unbuilt
    if program is None:
        entry["skipped"] = f"XLA has no option {', '.join(contender.options or ())}"
        return None
    entry["compile_seconds"] = time.perf_counter() - start
    if memory := program.memory_analysis():
        entry["temp_bytes"] = temp = memory.temp_size_in_bytes
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes
        entry["peak_bytes"] = held + temp - memory.alias_size_in_bytes
    entry["moved_bytes"] = _bytes((args, program.out_info))
    if contender.fuse:
        entry |= _choices(contender.fn, args, task.backend)
    return program


def _turn(task: Task, case: Case, name: str) -> contextlib.AbstractContextManager[Any]:
    if case.turn is None or name == OURS:
        return contextlib.nullcontext()
    return FileLock(pathlib.Path(task.scratch, f"{case.turn}.lock"))


def prepare(task: Task) -> Callable[[], Record]:
    """Compiles the task's programs. They run only in the function that it returns.

    Until then the process holds no arrays, so each row has the GPU's memory to itself.
    """
    case = cases.build(task)
    args = case.make()
    entries: dict[str, Record] = {name: {} for name in case.contenders}
    programs = {}
    for name, contender in case.contenders.items():
        with _failure_into(entries[name]), _turn(task, case, name):
            if program := _compile(task, contender, contender.repack(*args), entries[name]):
                programs[name] = program
    structure = jax.tree.structure(args)
    del args
    if BASELINE in programs:
        compile_comparison(case.result(programs[BASELINE].out_info))
    gc.collect()  # Flax models hold their arrays in cycles.
    record = {
        "environment": environment(task),
        "flops": case.flops,
        "tolerance": case.tolerance,
        "contenders": entries,
    }

    def measure() -> Record:
        if BASELINE in case.contenders:
            # The static parts, such as an optimiser's closures, must be those that were compiled.
            args = jax.tree.unflatten(structure, jax.tree.leaves(case.make()))
            _race(case, args, programs, entries, task.rounds)
            del args
            gc.collect()
        return record

    return measure


def compile_comparison(result: Any) -> None:
    """Compiles the check for results of this type, while other processes compile too."""
    for shape, dtype in {(x.shape, x.dtype) for x in jax.tree.leaves(result)}:
        zeros = jax.numpy.zeros(shape, dtype)
        oracle.relative_difference(zeros, zeros)


def _race(case: Case, args: tuple, programs: Record, entries: Record, rounds: int) -> None:
    calls, expected = {}, None
    for name, program in programs.items():
        contender = case.contenders[name]
        with _failure_into(entries[name]):
            own = contender.repack(*args)
            result = case.result(jax.block_until_ready(program(*own)))
            if name == BASELINE:
                expected = result
            elif contender.checked and expected is not None:
                entries[name]["difference"] = oracle.relative_difference(result, expected)
            calls[name] = pool.undisturbing(program, *own)
    for name, timing in stopwatch.measure(calls, rounds).items():
        entries[name] |= dataclasses.asdict(timing)


def warm_up() -> None:
    """Starts the stopwatch, which takes about as long as timing a row."""
    stopwatch.measure({"nothing": lambda: None}, rounds=1)
    gc.freeze()  # Keeps the collection after each row short.
