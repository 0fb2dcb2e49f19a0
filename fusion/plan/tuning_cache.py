"""What `autotune` measured, in one JSON file that the planner reads.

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
from typing import TYPE_CHECKING, Any

import filelock

from analysis import dtypes
from analysis.reasons import Refusal
from pallas_kernels.device import Device

if TYPE_CHECKING:
    from fusion.plan.chooser import Candidate

FORMAT = 1
FOLDER_VARIABLE = "FUSION_CACHE_DIR"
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

type _Records = dict[str, dict[str, Any]]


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
        product, config = label(candidate), candidate.config
        if config is None:
            return Entry(product, "xla", [], {}, seconds, xla_seconds)
        parts, fields = sorted(candidate.growth.parts), dataclasses.asdict(config)
        return Entry(product, config.backend, parts, fields, seconds, xla_seconds)

    def pick(self, candidates: list[Candidate]) -> Candidate:
        """This entry's candidate, or the planner's own choice if it is not among them."""
        if self.backend == "xla" and any(c.config is None for c in candidates):
            raise Refusal(
                "fusion.autotune measured no kernel that is faster than XLA",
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
    """Names a product for people, as in `bf16 m=16 n=4096 k=4096`."""
    gemm = candidate.growth.fusion
    batch = f" b={gemm.b}" * (gemm.b > 1)
    return f"{dtypes.NAMES[gemm.operand_type]}{batch} m={gemm.m} n={gemm.n} k={gemm.k}"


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


def lookup(fusion: str, device: Device, interpret: bool) -> Entry | None:
    """The entry for the product whose candidates have the key `fusion`."""
    file = path()
    try:
        records = _read(file)
    except (OSError, ValueError) as error:
        _warn(file, f"cannot be read ({error}), so it is ignored")
        records = {}
    unsaved = _unsaved.get(file, {})
    if not records and not unsaved:
        return None
    key = _identity(_key(fusion, device, interpret))
    record = unsaved.get(key) or records.get(key)
    return Entry(**{name: record[name] for name in _VALUE}) if record else None


def store(fusion: str, device: Device, interpret: bool, entry: Entry) -> None:
    """Adds an entry, beside those that other processes have added."""
    file, record = path(), _key(fusion, device, interpret) | dataclasses.asdict(entry)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        # Renaming would replace a read-only file, and root may write anywhere.
        for target in filter(os.path.exists, (file.parent, file)):
            if not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
                raise PermissionError(f"{target} is read-only")
        with filelock.FileLock(f"{file}.lock", timeout=_LOCK_SECONDS):
            _write(file, _read(file) | {_identity(record): record})
        _unsaved.get(file, {}).pop(_identity(record), None)
    except (OSError, ValueError) as error:
        _warn(file, f"cannot be updated ({error}), so new results last only for this process")
        _unsaved.setdefault(file, {})[_identity(record)] = record


def _key(fusion: str, device: Device, interpret: bool) -> dict[str, Any]:
    # The interpreter's times say nothing about the GPU that it stands for.
    gpu = "interpreter" if interpret else f"{device.name}, {device.cores} cores"
    return {"fusion": fusion, "gpu": gpu, "versions": versions()}


def _identity(record: dict[str, Any]) -> str:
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
        case {"format": int(number), "entries": list(records)} if number == FORMAT:
            for place, record in enumerate(records):
                for name, kind in (_KEY | _VALUE).items():
                    if not (isinstance(record, dict) and isinstance(record.get(name), kind)):
                        raise ValueError(f"entry {place} has no valid {name!r}")
            return {_identity(record): record for record in records}
    raise ValueError("it is not a tuning cache")


def _write(file: pathlib.Path, records: _Records) -> None:
    """Readers take no lock, so the file changes in one step. Sorted entries keep diffs small."""
    entries = [records[key] for key in sorted(records)]
    draft = pathlib.Path(f"{file}.{os.getpid()}.tmp")
    try:
        with draft.open("w", encoding="utf-8") as out:
            print(
                json.dumps({"format": FORMAT, "entries": entries}, indent=2), file=out, flush=True
            )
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
