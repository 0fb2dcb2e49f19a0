"""One product with several consumers, which see its scores under different scales, caps and masks.

Each consumer may land in another kernel, or in the other pass of a gradient, and compute the scores
again there. A maximum or a picked element from one of them must still fit the scores of the next.
Where the oracle would forgive a miss as a legal rounding, the result comes with a bound.
"""

import dataclasses
import math

import numpy as np

from tests.random_programs.attention import SOFTMAXES
from tests.random_programs.builder import Builder, Value
from tests.random_programs.sharing import SLACK
from tests.random_programs.subject import Bound

_SCALES = ("{0} * 0.3", "{0} / 0.7", "{0} / 7", "{0} * 0.177 / 0.7", "2 * {0}", "{0} * 5.3")
_CAPS = ("5 * jnp.tanh({0} / 5)", "30 * jnp.tanh({0} / 3) + 0.1", "jnp.clip({0}, -2.5, 50)")
_NORMALISATIONS = (
    "jax.nn.log_softmax({0})",
    "jax.nn.log_softmax({0})",
    "jax.nn.softmax({0})",
    "{0} - {0}.max(-1, keepdims=True)",
    "{0} - jax.nn.logsumexp({0}, -1, keepdims=True)",
)
#: Each gives one element of every row. A chain can find the first kind itself.
_MAXIMA = ("{0}.max(-1, keepdims=True)", "lax.stop_gradient({0}).max(-1, keepdims=True)")
_OTHER_ELEMENTS = (
    "lax.top_k({0}, 3)[0][..., -1:]",
    "jnp.take_along_axis({0}, {0}.argmax(-1, keepdims=True), -1)",
    "{0}[..., :1]",
)
_MINIMA = ("{0}.min(-1, keepdims=True)", "-(-{0}).max(-1, keepdims=True)")
#: What may lie between a picked element and its comparison, without changing it.
_DETOURS = (
    "{0}",
    "{0}",
    "{0}.astype(f32)",
    "jnp.where(jnp.isnan({0}), 0, {0})",
    "jnp.maximum({0}, -6e4)",
    "lax.stop_gradient({0})",
)
#: Each holds where the scores `{0}` are the element `{1}`.
_MEETINGS = (
    "{0} == {1}", "{0} == {1}", "({0} >= {1}) & ~({0} > {1})", "{0} - {1} == 0",
    "jnp.abs({0} - {1}) <= 0", "1 - jnp.abs(jnp.sign({0} - {1}))", "3 * ({0} - {1}) == 0",
    "jnp.exp({0} - {1}) == 1", "jnp.floor({0} - {1}) == 0",
)  # fmt: skip
#: Masks keep this many first columns, so every row has a third greatest score.
_ALWAYS_KEPT = 3


@dataclasses.dataclass(frozen=True)
class View:
    """The scores after some steps. If it `is_masked`, some are infinite or hugely negative."""

    z: Value
    is_masked: bool = False


@dataclasses.dataclass(frozen=True)
class Result:
    """An output, and the range that each of its elements lies in under any rounding."""

    value: Value
    low: float = -math.inf
    high: float = math.inf
    meaning: str = ""


class Scores:
    """A product, and the views of it that consumers have asked for so far.

    Attributes:
      may_store: whether consumers may need the scores in memory, as a sort does. One that does so
        usually ends every chain, and the scores are then computed only once.
    """

    def __init__(self, b: Builder) -> None:
        self._b, self.dtype = b, b.weighted({"bf16": 5, "f16": 1, "f32": 4})
        self.may_store = b.option({"only_swept": 3, "may_store": 2}) == "may_store"
        lengths = (128, 64, 192, 256) if b.aligned else (100, 70, 150, 200)
        heads, rows, columns = (2,) * b.chance(15), b.pick(lengths[:2]), b.pick(lengths)
        depth = b.weighted({16: 8, 32: 3, 320: 1} if b.aligned else {8: 3, 12: 3, 20: 2})
        q = b.input((*heads, rows, depth), self.dtype, b.pick((1, 3)) * depth**-0.5)
        k = b.input((*heads, columns, depth), self.dtype)
        queries, keys = (b.held_by(x).astype(np.float64) for x in (q, k))
        self._best = (queries @ keys.mT).argmax(-1)
        kind = b.option({"f32_scores": 5, "widened_scores": 2, "narrow_scores": 2})
        wide = ", preferred_element_type=f32" * (kind == "f32_scores")
        s = b.let(f"jnp.einsum('...td,...sd->...ts', {{0}}, {{1}}{wide})", q, k)
        self._views = [View(b.cast(s, "f32") if kind == "widened_scores" else s)]
        self.shape = s.shape

    def view(self, *, may_be_masked: bool = True) -> View:
        """One that another consumer has, or one that branches off from such a view."""
        b = self._b
        views = [view for view in self._views if may_be_masked or not view.is_masked]
        view = views[-1] if b.chance(50) else b.pick(views)
        for _ in range(b.weighted({0: 6, 1: 3, 2: 1} if len(views) > 1 else {0: 1, 1: 3, 2: 3})):
            self._views.append(view := self._step(view, may_be_masked))
        return view

    def _step(self, view: View, may_mask: bool) -> View:
        b, z = self._b, view.z
        steps = {"scaled": 4, "capped": 2, "biased": 1, "normalised": 2, "widened": 1}
        match b.option(steps | {"masked": 4 * may_mask}):
            case "scaled":
                z = b.let(b.pick(_SCALES), z)
            case "capped":
                z = b.let(b.pick(_CAPS), z)
            case "biased":
                z = b.let("{0} + {1}", z, b.input(z.shape[-b.between(1, 2) :], z.dtype))
            case "normalised":
                z = b.let(b.pick(_NORMALISATIONS), z)
            case "widened":
                z = b.cast(z, "f32")
            case "masked":
                fill = b.pick(("-jnp.inf", "-1e4" if z.dtype == "f16" else "-1e30"))
                return View(b.let(f"jnp.where({{1}}, {{0}}, {fill})", z, self._mask()), True)
        return View(z, view.is_masked)

    def _mask(self) -> Value:
        b, (rows, columns) = self._b, self.shape[-2:]
        i, j = f"jnp.arange({rows})[:, None]", f"jnp.arange({columns})"
        if b.chance(25):
            keep = b.rng.random(b.pick(((rows, columns), (1, columns)))) < 0.6
            return b.given(keep | (np.arange(columns) < _ALWAYS_KEPT), "pred")
        rule = b.pick((f"{i} >= {j}", f"jnp.abs({i} - {j}) < 40", f"{i} // 64 == {j} // 64"))
        return b.let(f"({rule}) | ({j} < {_ALWAYS_KEPT})")

    def labelled(self, view: View) -> Value:
        """An element of each row that a label names, and that no mask hides."""
        b, columns = self._b, self.shape[-1]
        if view.is_masked or b.chance(30):
            extent = _ALWAYS_KEPT if view.is_masked else columns
            labels = b.indices(self.shape[:-1], extent, hostile=False)
        else:  # Only the best label meets the maximum.
            labels = b.given(self._best, "i32")
        hot = f"jax.nn.one_hot({{1}}, {columns}, dtype={{0}}.dtype)"
        picks = ["jnp.take_along_axis({0}, {1}[..., None], -1)"] * 2
        picks += [f"jnp.where({hot} > 0, {{0}}, 0).sum(-1, keepdims=True)"]
        picks += [f"({{0}} * {hot}).sum(-1, keepdims=True)"] * (not view.is_masked)
        return b.let(b.pick(picks), view.z, labels)

    def element(self, view: View) -> Value:
        """One element of each row."""
        b = self._b
        if b.chance(35):
            return self.labelled(view)
        templates = _MAXIMA * 2 + _OTHER_ELEMENTS * self.may_store
        templates += _MINIMA * (self.may_store and not view.is_masked)
        return b.let(b.pick(templates), view.z)

    def mixed(self, weights: Value, *, of_ones: bool = False) -> Value:
        """The product of `weights` and some values."""
        b = self._b
        shape = (*self.shape[:-2], self.shape[-1], b.pick((16, 32) if b.aligned else (12, 24)))
        values = b.given(np.ones(shape), self.dtype) if of_ones else b.input(shape, self.dtype)
        return b.let("{0} @ {1}", b.cast(weights, self.dtype), values)


def _softmax(b: Builder, z: Value) -> Value:
    return b.let(b.weighted(SOFTMAXES).replace("AXIS", "-1"), z)


def attended(b: Builder, scores: Scores) -> list[Result]:
    z = scores.view().z
    if z.dtype == "f32" and b.chance(20):
        total = scores.mixed(_softmax(b, z), of_ones=True)
        return [Result(total, 1 - SLACK, 1 + SLACK, "the weights sum to 1")]
    mixed = scores.mixed(_softmax(b, z))
    # A cotangent that depends on the result takes other sweeps.
    return [Result(b.let("jnp.sin({0})", mixed) if b.chance(30) else mixed)]


def log_sum(b: Builder, scores: Scores) -> list[Result]:
    axis = b.weighted({-1: 5, -2: 1})
    z = scores.view(may_be_masked=axis == -1).z
    return [Result(b.let(f"jax.nn.logsumexp({{0}}, {axis})", z))]


def extreme(b: Builder, scores: Scores) -> list[Result]:
    view = scores.view()
    templates = ["{0}.max(-1)"] * 3 + ["{0}.max()"]
    templates += ["jax.nn.log_softmax({0}).max(-1)", "jax.nn.softmax({0}).max(-1)"]
    templates += ["{0}.argmax(-1)", "lax.top_k({0}, 3)[0]"] * scores.may_store
    if not view.is_masked:
        templates += ["{0}.max(-2)", "jnp.abs({0}).max(-1)"]
        templates += ["{0}.min(-1)", "{0}.min(-1)", "{0}.argmin(-1)"] * scores.may_store
    return [Result(b.let(b.pick(templates), view.z))]


def picked(b: Builder, scores: Scores) -> list[Result]:
    return [Result(scores.element(scores.view()))]


def _counted(b: Builder, scores: Scores, holds: Value) -> Value:
    """How many of each row hold. `holds` may be a float, of zeros and ones."""
    if b.chance(50):
        return scores.mixed(holds, of_ones=True)
    templates = ["{0}.astype(f32).sum(-1)", *["{0}.sum(-1)", "{0}.any(-1)"] * scores.may_store]
    return b.let(b.pick(templates), holds)


def found_again(b: Builder, scores: Scores) -> list[Result]:
    """Counts the scores that equal one of themselves, as the rank of a label does."""
    view = scores.view()
    element = scores.element(view)
    holds = b.let(b.pick(_MEETINGS), view.z, b.let(b.pick(_DETOURS), element))
    count = Result(_counted(b, scores, holds), low=1, meaning="some score is the picked one")
    return [count, *[Result(element)] * b.chance(50)]


def below_the_maximum(b: Builder, scores: Scores) -> list[Result]:
    """Compares two values of each row, as an accuracy does, with no array of the scores' size."""
    view = scores.view(may_be_masked=b.chance(30))
    if b.chance(50):
        view = View(b.let(b.pick(_NORMALISATIONS), view.z), view.is_masked)
    element = scores.labelled(view) if b.chance(70) else scores.element(view)
    pair = b.let(b.pick(_DETOURS), element), b.let("{0}.max(-1, keepdims=True)", view.z)
    holds = b.let(b.pick(("{0} <= {1}", "{1} - {0} >= 0", "2 * {0} <= 2 * {1}")), *pair)
    return [Result(holds, low=1, meaning="no score exceeds the maximum"), Result(element)]


def within_extremes(b: Builder, scores: Scores) -> list[Result]:
    view = scores.view()
    templates = ["{0} > {0}.max(-1, keepdims=True)", "{0} > {0}.max(-2, keepdims=True)"]
    templates += ["{0} > {0}.max()", *["{0} < {0}.min(-1, keepdims=True)"] * scores.may_store]
    beyond = _counted(b, scores, b.let(b.pick(templates), view.z))
    return [Result(beyond, 0, 0, "no score lies outside its own extremes")]


def thresholded(b: Builder, scores: Scores) -> list[Result]:
    """A softmax of the scores that reach one of their own. A row that lost that one is NaN."""
    view = scores.view()
    kept = b.let("jnp.where({0} >= {1}, {0}, -jnp.inf)", view.z, scores.element(view))
    if b.chance(30):
        return [Result(b.let("jax.nn.logsumexp({0}, -1)", kept))]
    return [Result(scores.mixed(_softmax(b, kept)))]


def summed(b: Builder, scores: Scores) -> list[Result]:
    z = scores.view(may_be_masked=False).z
    templates = (
        "{0}.sum(-1)", "{0}.mean(-2)", "{0}.astype(f32).var(-1)", "jnp.square({0}).mean()",
        "(jax.nn.softmax({0}) * jax.nn.log_softmax({0})).sum(-1)",
        "(jax.nn.softmax({0}) * {0}).sum(-1)",
        "({0} > {0}.mean(-1, keepdims=True)).astype(f32).sum(-1)",
    )  # fmt: skip
    return [Result(b.let(b.pick(templates), z))]


def stored(b: Builder, scores: Scores) -> list[Result]:
    z = scores.view().z
    return [Result(b.cast(z, scores.dtype) if b.chance(30) else z)]


_CONSUMERS = {
    attended: 4, extreme: 6, found_again: 4, log_sum: 3, picked: 2, thresholded: 2, summed: 2,
    below_the_maximum: 3, within_extremes: 2,
}  # fmt: skip


def several_consumers(b: Builder) -> list[Value]:
    scores = Scores(b)
    weights = _CONSUMERS | {stored: 3 * scores.may_store}
    consumers = [b.weighted(weights) for _ in range(b.weighted({2: 6, 3: 3, 4: 1}))]
    if b.chance(55):  # Without a second product there is no chain in the forward pass.
        consumers[b.between(0, len(consumers) - 1)] = attended
    b.features.update(consumer.__name__ for consumer in consumers)
    b.option({"any_transformation": 6, "wants_gradient": 5, "wants_tangent": 1})
    b.features.add("wants_results")  # The bounds are on those.
    results = [result for consumer in consumers for result in consumer(b, scores)]
    b.bounds += [
        Bound(output, None, result.low, result.high, result.meaning)
        for output, result in enumerate(results)
        if result.meaning
    ]
    return [result.value for result in results]


STRUCTURES = {several_consumers: 1}
