"""Reports and benchmarks as people see them."""

import html.parser

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from analysis import load_hlo
from fusion import stopwatch
from fusion.tuning import benchmarking


class Page(html.parser.HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find(self, name):
        return [attributes for tag, attributes in self.elements if tag == name]


def explain(fn, *shapes):
    args = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    return fusion.explain(fn, *args, backend="mosaic", device="h100")


def test_a_diagram_shows_inside_outside_and_movement():
    def fn(x, w, scales):
        return jnp.sort(x @ (w * jnp.repeat(scales, 512, axis=0)))

    report = explain(fn, (128, 1024), (1024, 128), (2, 128))
    page = Page(report._repr_html_())
    assert "broadcast_in_dim" in page.text and report.fusions[0].stops[0].why in page.text
    heights = [
        {point.split(",")[1] for point in line["points"].split()} for line in page.find("polyline")
    ]
    steps = min(1024 // report.fusions[0].config.block_k, 16)
    assert sorted(map(len, heights))[1:] == [steps, steps] and min(map(len, heights)) <= 2


def test_equal_layers_fold_together():
    def model(x, *weights):
        for w in weights:
            x = jax.lax.cumsum(jnp.tanh(x @ w))
        return x

    report = explain(model, *[(64, 64)] * 33)
    page = Page(report._repr_html_())
    assert len(report.fusions) == 32 and len(page.find("details")) == 1
    assert "\N{MULTIPLICATION SIGN}32" in page.text
    assert "repeats   31 times" in str(report)  # Nothing comes before the first layer.


@pytest.mark.parametrize("element", ["bf16", "c64"], ids=["fused", "declined"])
def test_a_saved_page_stands_alone_and_names_stay_text(element, tmp_path):
    name = '<img src=x onerror="alert(1)">&é'
    text = f"x = {element}[64,64] parameter(0)\ny = {element}[64,64] dot(x, x), "
    program = load_hlo(text + "lhs_contracting_dims={1}, rhs_contracting_dims={0}", name)
    explain(program).save_html(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert name in page.text
    assert not page.find("script") and "url(" not in page.text
    assert not any(
        {"src", "href", "onerror"} & attributes.keys() for _, attributes in page.elements
    )


def layer(params, x, activation):
    return {"y": activation(x @ params["w"]), "key": jax.random.key(0), "label": "static"}


ARGS = {"w": np.eye(32, dtype=np.float32)}, np.ones((16, 32), np.float32), jnp.tanh


def test_benchmark_times_and_checks_both_versions(monkeypatch):
    measure = stopwatch.measure

    def scripted(calls, rounds):
        assert all(timing.seconds > 0 for timing in measure(calls, rounds).values())
        return {"plain": stopwatch.Timing(3e-3), "fused": stopwatch.Timing(2e-3)}

    monkeypatch.setattr(stopwatch, "measure", scripted)
    result = fusion.benchmark(layer, *ARGS, backend="triton", interpret=True, rounds=1)
    assert result.agrees and result.speedup == pytest.approx(1.5)
    for shown in (str(result), Page(result._repr_html_()).text):
        assert "1.5x" in shown and "2.00 ms" in shown and "interpreted" in shown


def test_benchmark_warns_of_a_wrong_result(monkeypatch):
    monkeypatch.setattr(benchmarking, "fuse", lambda fn, **_: lambda *xs: [2 * y for y in fn(*xs)])
    with pytest.warns(RuntimeWarning, match="differs"):
        result = fusion.benchmark(layer, *ARGS, rounds=1)
    assert not result.agrees and "DISAGREE" in str(result)


def test_benchmark_refuses_bad_input():
    with pytest.raises(ValueError, match="not 0"):
        fusion.benchmark(layer, *ARGS, rounds=0)
    with pytest.raises(TypeError, match="Expected a function"):
        fusion.benchmark(np.ones(2))
