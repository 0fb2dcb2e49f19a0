"""What was measured, in one JSON file that the planner reads: `autotune`'s entries, and trials.

An entry is only ever compared with the planner's own candidates, so whatever the file holds, it can
do no more than choose among kernels that are already legal.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.metadata
import json
import os
import pathlib
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import filelock

from analysis.reasons import Refusal
from fusion.plan.candidates import Candidate
from pallas_kernels.device import Device

FORMAT = 1
FOLDER_VARIABLE = "FUSION_CACHE_DIR"
INTERPRETER = "interpreter"
_LOCK_SECONDS = 10
_PACKAGES = ("jax-gemm-fusion", "jax", "jaxlib", "triton")
_KEY = {"fusion": str, "gpu": str, "versions": dict}
_VALUE = {
    "product": str,
    "backend": str,
    "parts": list,
    "config": dict,
    "seconds": int | float,
    "xla_seconds": int | float,
}
_TRIAL = {"product": str, "seconds": dict}
# The lists of the file, and the fields of their records. A file need not have trials.
_LISTS: dict[str, dict[str, Any]] = {"entries": _VALUE, "trials": _TRIAL}

type Times = Mapping[str, float | None]
type _Record = dict[str, Any]
type _Records = dict[tuple[str, str], _Record]  # By list, and by identity.


class TuningCacheWarning(RuntimeWarning):
    """The cache cannot be read or written. It is left as it is."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """The fastest way that was found to run one product.

    Attributes:
        product: its type and extents, for people who read the file.
        backend: "mosaic", "triton" or "xla".
        parts: those of "lhs", "rhs" and "epilogue" that the kernel absorbs.
        seconds, xla_seconds: the tuned function's time with this choice, and with XLA's product.
    """

    product: str
    backend: str
    parts: list[str]
    config: dict[str, Any]
    seconds: float
    xla_seconds: float

    @staticmethod
    def of(candidate: Candidate, seconds: float, xla_seconds: float) -> Entry:
        product, config = candidate.product, candidate.config
        if config is None:
            return Entry(product, "xla", [], {}, seconds, xla_seconds)
        parts, fields = sorted(candidate.growth.parts), dataclasses.asdict(config)
        return Entry(product, config.backend, parts, fields, seconds, xla_seconds)

    def pick(self, candidates: list[Candidate]) -> Candidate:
        """This entry's candidate, or the planner's own choice if it is not among them."""
        if self.backend == "xla" and any(c.config is None for c in candidates):
            raise Refusal(
                "fusion.autotune measured no kernel that is faster than XLA, with which the "
                f"function took {self.xla_seconds * 1e6:.1f} µs",
                'pass backend="mosaic" or "triton"',
            )
        return min(filter(self._matches, candidates), key=self._novelty, default=candidates[0])

    def _matches(self, candidate: Candidate) -> bool:
        """Each tiling is offered under one band only, which a later release may change."""
        config = candidate.config
        return (
            config is not None
            and (config.backend, sorted(candidate.growth.parts)) == (self.backend, self.parts)
            and (self.config | {"band": config.band}).items() <= vars(config).items()
        )

    def _novelty(self, candidate: Candidate) -> int:
        """How many fields that were added since the entry was stored are not at their defaults."""
        assert candidate.config is not None
        added = (f for f in dataclasses.fields(candidate.config) if f.name not in self.config)
        return sum(getattr(candidate.config, field.name) != field.default for field in added)


def label(candidate: Candidate) -> str:
    return candidate.product


# What could not be written still applies until the process ends.
_unsaved: dict[pathlib.Path, _Records] = {}
_warned: set[pathlib.Path] = set()


def path() -> pathlib.Path:
    """The cache's file, which need not exist."""
    if named := os.environ.get(FOLDER_VARIABLE):
        return pathlib.Path(os.path.expanduser(named), "tuning.json")
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(usual)
    return pathlib.Path(home, "jax-gemm-fusion", "tuning.json")


@functools.cache
def versions() -> dict[str, str | None]:
    """The installed version of each package that a kernel's speed depends on."""
    found: dict[str, str | None] = {}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found


def gpu_name(device: Device, interpret: bool) -> str:
    # The interpreter's times say nothing about the GPU that it stands for.
    return INTERPRETER if interpret else f"{device.name}, {device.cores} cores"


def lookup(fusion: str, device: Device, interpret: bool) -> Entry | None:
    """The entry for the product whose candidates have the key `fusion`."""
    record = _find("entries", fusion, gpu_name(device, interpret))
    return Entry(**{name: record[name] for name in _VALUE}) if record else None


def store(fusion: str, device: Device, interpret: bool, entry: Entry) -> None:
    """Adds or replaces an entry, beside those that other processes have added."""
    record = _key(fusion, gpu_name(device, interpret)) | dataclasses.asdict(entry)
    _add("entries", record, replace=True)


def has_trials(gpu: str) -> bool:
    return any(kind == "trials" and r["gpu"] == gpu for (kind, _), r in _everything().items())


def lookup_trial(key: str, gpu: str) -> Times | None:
    record = _find("trials", key, gpu)
    return record["seconds"] if record else None


def store_trial(key: str, gpu: str, product: str, seconds: Times) -> Times:
    """Adds a trial and returns its times: those of another process, if that one was first."""
    rounded = {label: time and float(f"{time:.4g}") for label, time in seconds.items()}
    record = _key(key, gpu) | {"product": product, "seconds": rounded}
    return _add("trials", record, replace=False)["seconds"]


def _everything() -> _Records:
    file = path()
    try:
        records = _read(file)
    except (OSError, ValueError) as error:
        _warn(file, f"cannot be read ({error}), so it is ignored")
        records = {}
    return records | _unsaved[file] if file in _unsaved else records


def _find(kind: str, key: str, gpu: str) -> _Record | None:
    records = _everything()
    return records.get((kind, _identity(_key(key, gpu)))) if records else None


def _add(kind: str, record: _Record, replace: bool) -> _Record:
    file, place = path(), (kind, _identity(record))
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # Renaming would replace a read-only file, and root may write anywhere.
        for target in filter(os.path.exists, (file.parent, file)):
            if not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
                raise PermissionError(f"{target} is read-only")
        with filelock.FileLock(f"{file}.lock", timeout=_LOCK_SECONDS):
            records = _read(file)
            if place in records and not replace:
                return records[place]
            _write(file, records | {place: record})
        _unsaved.get(file, {}).pop(place, None)
    except (OSError, ValueError) as error:
        _warn(file, f"cannot be updated ({error}), so new results last only for this process")
        _unsaved.setdefault(file, {})[place] = record
    return record


def _key(fusion: str, gpu: str) -> _Record:
    return {"fusion": fusion, "gpu": gpu, "versions": versions()}


def _identity(record: _Record) -> str:
    return json.dumps([record[name] for name in _KEY], sort_keys=True)


def _read(file: pathlib.Path) -> _Records:
    try:
        return _parse(file.read_bytes())
    except FileNotFoundError:
        return {}


@functools.lru_cache(maxsize=1)
def _parse(text: bytes) -> _Records:
    try:
        data = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    match data:
        case {"format": int(number)} if number > FORMAT:
            raise ValueError(f"its format is {number}, and this version knows only {FORMAT}")
        case {"format": int(number), "entries": list()} if number == FORMAT:
            return {
                (kind, _identity(record)): record
                for kind in _LISTS
                for record in _valid(kind, data.get(kind, []))
            }
    raise ValueError("it is not a tuning cache")


def _valid(kind: str, records: object) -> list[_Record]:
    noun = "entry" if kind == "entries" else "trial"
    if not isinstance(records, list):
        raise ValueError(f"its {kind} are not a list")
    for place, record in enumerate(records):
        for name, expected in (_KEY | _LISTS[kind]).items():
            if not (isinstance(record, dict) and isinstance(record.get(name), expected)):
                raise ValueError(f"{noun} {place} has no valid {name!r}")
        times = record["seconds"].values() if kind == "trials" else ()
        if not all(time is None or (isinstance(time, int | float) and time > 0) for time in times):
            raise ValueError(f"{noun} {place} has no valid 'seconds'")
    return records


def _write(file: pathlib.Path, records: _Records) -> None:
    """Readers take no lock, so the file changes in one step. Sorted entries keep diffs small."""
    lists: dict[str, list[_Record]] = {"entries": []}
    for place in sorted(records):
        lists.setdefault(place[0], []).append(records[place])
    draft = pathlib.Path(f"{file}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as out:
            print(json.dumps({"format": FORMAT, **lists}, indent=2), file=out, flush=True)
            os.fsync(out.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _warn(file: pathlib.Path, problem: str) -> None:
    if file not in _warned:
        _warned.add(file)
        remedy = f"Repair or remove it, or set {FOLDER_VARIABLE} to another folder."
        warnings.warn(
            f"The tuning cache {file} {problem}. {remedy}", TuningCacheWarning, stacklevel=3
        )
