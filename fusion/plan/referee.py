"""Settles by measurement whether a kernel beats XLA, for any pass of the planner.

A pass asks `judge`, which never waits: it answers from the tuning cache, or notes the question and
says that it has no times. XLA's side of that trial compiles while the draft goes on. The planner
then has all open questions measured together, and plans again.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import warnings
from collections.abc import Collection, Iterable, Mapping

from analysis.program.graph import Graph, Op
from fusion import targets
from fusion.options import KernelBuildWarning, Options
from fusion.plan import consensus, tuning_cache
from fusion.trials.excerpt import Alternative, Excerpt, is_portable
from fusion.trials.runner import XLA, Outcome, Runner, Trial
from pallas_kernels.device import Device

# Below this, even a choice that is wrong by a quarter costs no more than a launch.
SMALLEST_SECONDS = 8e-6
PENDING = "its trial is yet to run"
# Each kernel adds about half a second to the first call. Every question gets one, and while there
# are fewer than this in all, the costliest get more.
_KERNEL_BUDGET, _MOST_KERNELS = 9, 4
# XLA is not timed if it is expected to take this many times as long as a kernel, and a kernel with
# its neighbours then proves to take under half of what is expected of XLA without them.
_HOPELESS = 3
# Each term of a long sum has the others for neighbours, and so a trial of its own that holds them.
_MOST_INPUTS = 32
# The share of a rival's time to beat: that of XLA, or of the kernel that the cost model prefers.
_OVER_XLA, _OVER_FAVOURITE = 0.99, 0.98


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What is known of one question.

    Attributes:
        seconds: the time of each label with its neighbours, the cost model's favourite first. A
            kernel that failed has None. `XLA` is missing if it had no chance.
        unmeasured: why there are no times, in which case the cost model decides.
    """

    seconds: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    unmeasured: str = ""

    @property
    def fastest_kernel(self) -> str | None:
        times = {label: t for label, t in self.seconds.items() if t is not None and label != XLA}
        favourite = next(iter(times), None)
        return min(
            times,
            key=lambda label: times[label] * (_OVER_FAVOURITE if label == favourite else 1),
            default=None,
        )

    @property
    def winner(self) -> str | None:
        """The label to use, which may be `XLA`. With no times it is None."""
        if self.unmeasured:
            return None
        kernel, xla = self.fastest_kernel, self.seconds.get(XLA)
        if kernel is None or (xla is not None and (self.seconds[kernel] or 0) > _OVER_XLA * xla):
            return XLA
        return kernel


@dataclasses.dataclass(frozen=True)
class _Question:
    what: str
    trial: Trial
    seconds: float
    asker: Referee


@dataclasses.dataclass
class _Docket:
    """What the referees of a jaxpr and of its bodies share."""

    open: dict[str, _Question] = dataclasses.field(default_factory=dict)
    verdicts: dict[str, Verdict] = dataclasses.field(default_factory=dict)
    runner: Runner | None = None
    rounds: int = 0


class Referee:
    """Judges the choices of one jaxpr.

    Attributes:
        donated: the positions of the jaxpr's arguments whose buffers its results may take.
        is_idle: whether `judge` can never have times, so that no pass need offer alternatives.
        idle: its answer then.
    """

    def __init__(self, options: Options, device: Device, donated: Collection[int] = ()) -> None:
        self.donated = donated
        self._gpu = tuning_cache.gpu_name(device, options.interpret)
        self._timer = targets.timer(device, options)
        self._docket = _Docket()
        self._budget = _KERNEL_BUDGET
        is_off = options.measure is False or options.backend != "auto"
        self.idle = Verdict(unmeasured="measuring is off" if is_off else "its GPU is not present")
        has_times = self._timer or consensus.is_needed() or tuning_cache.has_trials(self._gpu)
        self.is_idle = is_off or not has_times

    def for_body(self, donated: Collection[int]) -> Referee:
        """A referee for a body inside this jaxpr. `measure` answers the questions of both."""
        referee = copy.copy(self)
        referee.donated, referee._budget = donated, _KERNEL_BUDGET
        return referee

    @property
    def on_gpu(self) -> bool:
        """Whether its times are those of a GPU, and not of the interpreter."""
        return self._timer is not None and self._gpu != tuning_cache.INTERPRETER

    @property
    def has_questions(self) -> bool:
        return bool(self._docket.open)

    @property
    def has_asked(self) -> bool:
        """Whether it has needed any trial, as it does not with a warm cache."""
        return self.has_questions or self._docket.rounds > 0

    def close(self) -> None:
        """Drops the questions that are still open, and ends the threads that compile for them."""
        if self._docket.runner:
            self._docket.runner.close()
        self._docket.runner, self._docket.open = None, {}

    def recall(self, graph: Graph, ops: Collection[Op], key: str) -> Verdict | None:
        """What `judge` would say, if a trial has settled it."""
        # The processes of a job hold different caches, so they must all come to ask `judge`.
        if self.is_idle or consensus.is_needed() or not all(map(is_portable, ops)):
            return None
        key = f"{key}-{self._excerpt(graph, ops).digest}"
        if key not in self._docket.verdicts and (
            times := tuning_cache.lookup_trial(key, self._gpu)
        ):
            self._settle(key, Verdict(times))
        return self._docket.verdicts.get(key)

    def _excerpt(self, graph: Graph, ops: Collection[Op], as_written: bool = False) -> Excerpt:
        return Excerpt(graph, ops, [graph.inputs[i] for i in self.donated], as_written)

    def judge(
        self,
        graph: Graph,
        ops: Collection[Op],
        alternatives: Iterable[Alternative],
        *,
        key: str,
        what: str,
        seconds: float,
        xla_seconds: float,
        with_host: bool = False,
        as_written: bool = False,
    ) -> Verdict:
        """The times of `alternatives`, and of XLA running `ops`, as far as they are known yet.

        Args:
            ops: live operations of `graph`, with a product among them. Each alternative
                replaces values that they make.
            alternatives: the most promising first. Only the first is sure to be timed, and none
                is taken from an iterator unless a trial is needed.
            key: names what `ops` compute, the same in every process.
            what: names it for people.
            seconds, xla_seconds: the cost model's times for the first alternative and for XLA.
            with_host: count the host's time to launch the alternatives, as for a whole program.
            as_written: if XLA wins, `graph` runs as it is, with no further pass.
        """
        if self.is_idle:
            return self.idle
        if xla_seconds < SMALLEST_SECONDS and self._gpu != tuning_cache.INTERPRETER:
            return Verdict(unmeasured="it is too small to matter")
        if strange := next((op for op in ops if not is_portable(op)), None):
            return Verdict(unmeasured=f"{strange.name} cannot run outside its program")
        excerpt = self._excerpt(graph, ops, as_written)
        if len(excerpt.inputs) > _MOST_INPUTS and len(ops) < len(graph.ops):
            return Verdict(unmeasured=f"with its neighbours it reads {len(excerpt.inputs)} arrays")
        key = f"{key}-{excerpt.digest}" + "-clock" * with_host
        if key not in self._docket.verdicts and key not in self._docket.open:
            if known := consensus.settled(self._question(key)):
                self._docket.verdicts[key] = Verdict(**known)
            elif times := tuning_cache.lookup_trial(key, self._gpu):
                self._settle(key, Verdict(times))
            elif self._timer is None:
                self._settle(key, self.idle)
            else:
                decisive = xla_seconds / 2 if xla_seconds > _HOPELESS * seconds else None
                decisive = None if with_host else decisive
                few = list(itertools.islice(alternatives, _MOST_KERNELS))
                if not few:
                    return Verdict(unmeasured="no kernel for it can exist")
                for alternative in few:
                    excerpt.admit(alternative)
                trial = Trial(excerpt, few, decisive, with_host)
                self._docket.open[key] = _Question(what, trial, seconds, self)
                self._docket.runner = self._docket.runner or Runner(self._timer)
                self._docket.runner.begin(trial)
        return self._docket.verdicts.get(key, Verdict(unmeasured=PENDING))

    def measure(self) -> None:
        """Answers the open questions."""
        questions, self._docket.open = self._docket.open, {}
        self._docket.rounds += 1
        keys: dict[Trial, str] = {}
        for asker in dict.fromkeys(question.asker for question in questions.values()):
            keys |= asker._allot({key: q for key, q in questions.items() if q.asker is asker})

        def report(trial: Trial, outcome: Outcome) -> None:
            key = keys[trial]
            self._settle(key, self._verdict(key, questions[key].what, trial, outcome))

        assert self._docket.runner is not None
        with contextlib.closing(self):
            self._docket.runner.run(list(keys), report)

    def _allot(self, questions: Mapping[str, _Question]) -> dict[Trial, str]:
        """The trial of each key, with its share of this jaxpr's budget of kernels."""
        total = sum(question.seconds for question in questions.values())
        spare = max(self._budget - len(questions), 0)
        keys = {}
        for key, question in questions.items():
            count = 1 + min(int(spare * question.seconds / total + 0.5), _MOST_KERNELS - 1)
            chosen = question.trial.alternatives[:count]
            self._budget -= len(chosen)
            keys[dataclasses.replace(question.trial, alternatives=chosen)] = key
        return keys

    def _verdict(self, key: str, what: str, trial: Trial, outcome: Outcome) -> Verdict:
        if outcome.obstacle:
            return Verdict(unmeasured=f"its trial could not run: {outcome.obstacle}")
        for label, error in outcome.faults.items():
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
            message = f"The kernel {label} for {what} failed in its trial. Please report this."
            warnings.warn(f"{message} {cause}", KernelBuildWarning, stacklevel=1)
        times = {option.label: outcome.seconds.get(option.label) for option in trial.alternatives}
        if not any(times.values()):  # The cause may be mended, so this is not stored.
            return Verdict(times)
        return Verdict(tuning_cache.store_trial(key, self._gpu, what, times | outcome.seconds))

    def _question(self, key: str) -> str:
        return f"trial/{self._gpu}/{key}"

    def _settle(self, key: str, verdict: Verdict) -> None:
        agreed = consensus.settle(self._question(key), dataclasses.asdict(verdict))
        self._docket.verdicts[key] = Verdict(**agreed or {})
