"""Asks XLA how each array of the plain program is sharded.

The plain program is lowered with a number on the instruction that defines each array. Where
shardings conflict, Shardy's answer depends on the order of instructions and on how XLA simplified
them, so XLA itself partitions the module first. Its decisions are fixed on the instructions that it
kept, Shardy's passes fill in the rest, and the shardings are read off beside the numbers.
"""

from __future__ import annotations

import bisect
import collections
import dataclasses
import functools
import io
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import jax
from jax.extend import core
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy, stablehlo
from jax.interpreters import mlir

from analysis.program.graph import REGION, Value, evaluate
from fusion.meshes import rehearsal, specs, tree
from fusion.meshes.rehearsal import Decided, Jit
from fusion.meshes.specs import Grid, Spec
from fusion.meshes.tree import Body

_PIPELINE = "builtin.module(func.func(chlo-legalize-to-stablehlo),sdy-propagation-pipeline)"
_RESULTS, _OPERAND = "fusion.results", "fusion.operand"

# Both return their operand. A copy is an instruction of its own, and so has its own sharding.
_number_p, _copy_p = core.Primitive("number"), core.Primitive("own_copy")


def _lower_number(ctx: mlir.LoweringRuleContext, x: ir.Value, *, number: int) -> list[ir.Value]:
    """Another instruction would change the order of propagation, so it is the last resort."""
    if isinstance(x, ir.OpResult) and x.owner.operation.name.startswith("stablehlo."):
        attributes = x.owner.attributes
        earlier = list(ir.DenseI32ArrayAttr(attributes[_RESULTS])) if _RESULTS in attributes else []
        attributes[_RESULTS] = ir.DenseI32ArrayAttr.get([*earlier, number, x.result_number])
    else:
        reader = stablehlo.CustomCallOp([], [x], _OPERAND, has_side_effect=ir.BoolAttr.get(True))
        reader.attributes[_OPERAND] = mlir.i32_attr(number)
    return [x]


_number_p.def_abstract_eval(lambda x, number: x)
_copy_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_number_p, _lower_number, cacheable=False)
mlir.register_lowering(_copy_p, lambda ctx, x: [stablehlo.convert(x.type, x)])


@dataclasses.dataclass(frozen=True)
class Shardings:
    """How the arrays inside regions, and their results, are sharded."""

    grid: Grid
    found: Mapping[Value, Spec | None]

    def of(self, value: Value) -> Spec | None:
        """None for what cannot be held as equal shards, which only XLA may then touch."""
        if not tree.is_plain_array(value):
            return None
        return self.found.get(value) if value.aval.shape else ()


def _numbered(body: Body, values: list[Value], *args: jax.Array) -> list[jax.Array]:
    """Runs the plain program. An array's number is its place in `values`, which this extends."""
    known = dict(zip(body.graph.inputs, args, strict=True))

    def number(some: Iterable[Value]) -> None:
        for value in some:
            if tree.is_plain_array(value) and value.shape and value not in body.patterns:
                array = known.get(value, value.constant)
                known[value] = _number_p.bind(array, number=len(values))
                values.append(value)

    if body.options:
        number([*body.graph.inputs, *body.constants()])
    for op in body.graph.ops:
        inner = body.inner.get(op, {})
        functions = {held: functools.partial(_numbered, b, values) for held, b in inner.items()}
        if op.name == REGION:
            results = functions[op.params["call_jaxpr"]](*evaluate((), known, op.inputs))
            known.update(zip(op.outputs, results, strict=True))
        else:
            evaluate([tree.rebuilt(op, functions) if inner else op], known, ())
        if body.options or op.name == REGION:
            number(op.outputs)
    outputs = zip(body.graph.outputs, evaluate((), known, body.graph.outputs), strict=True)
    return [_copy_p.bind(x) if body.options and v in body.patterns else x for v, x in outputs]


def _result_sharding(op: ir.Operation, index: int) -> ir.Attribute | None:
    if "sharding" in op.attributes:  # A reshard or a collective.
        return op.attributes["sharding"]
    for name in ("sdy.sharding", "out_shardings"):
        if name in op.attributes:
            return sdy.TensorShardingPerValueAttr(op.attributes[name]).shardings[index]
    return None


def _sharding(value: ir.Value) -> ir.Attribute | None:
    if isinstance(value, ir.OpResult):
        return _result_sharding(value.owner.operation, value.result_number)
    argument: ir.BlockArgument = ir.BlockArgument(value)
    owner, index = argument.owner.owner.operation, argument.arg_number
    if "in_shardings" in owner.attributes:
        return sdy.TensorShardingPerValueAttr(owner.attributes["in_shardings"]).shardings[index]
    if "arg_attrs" in owner.attributes:
        attributes = ir.DictAttr(ir.ArrayAttr(owner.attributes["arg_attrs"])[index])
        return attributes["sdy.sharding"] if "sdy.sharding" in attributes else None  # noqa: SIM401
    return _result_sharding(owner, index)  # A loop's argument is sharded as its result is.


def _shardings(module: ir.Module) -> Iterator[tuple[int, ir.Attribute | None]]:
    """The numbered arrays. Those with no sharding are replicated."""
    for op in _operations(module.operation):
        if _RESULTS in op.attributes:
            pairs = list(ir.DenseI32ArrayAttr(op.attributes[_RESULTS]))
            for number, index in zip(pairs[::2], pairs[1::2], strict=True):
                yield number, _result_sharding(op, index)
        if _OPERAND in op.attributes:
            yield ir.IntegerAttr(op.attributes[_OPERAND]).value, _sharding(op.operands[0])


def _meshes(module: ir.Module) -> dict[str, Grid]:
    """The meshes that have the devices in the program's order, by the name of each."""
    found = {}
    for op in module.body:
        if op.operation.name == "sdy.mesh":
            mesh = sdy.MeshAttr(op.attributes["mesh"])
            axes = list(map(sdy.MeshAxisAttr, mesh.axes))
            if any(axis.size > 1 for axis in axes) and not mesh.device_ids:
                grid = Grid(tuple(axis.name for axis in axes), tuple(axis.size for axis in axes))
                found[ir.StringAttr(op.attributes["sym_name"]).value] = grid
    return found


def _spec(attribute: ir.Attribute, meshes: Mapping[str, Grid], grid: Grid) -> Spec | None:
    sharding = sdy.TensorShardingAttr(attribute)
    mesh = meshes.get(str(sharding.mesh_or_ref).removeprefix("@"))
    spec = []
    for dimension in map(sdy.DimensionShardingAttr, sharding.dimension_shardings):
        digits: specs.Digits = ()
        for axis in map(sdy.AxisRefAttr, dimension.axes):
            if mesh is None:
                return None
            place = mesh.names.index(axis.name)
            before, size = math.prod(mesh.sizes[:place]), mesh.sizes[place]
            if axis.sub_axis_info is not None:
                part = sdy.SubAxisInfoAttr(axis.sub_axis_info)
                before, size = before * part.pre_size, part.size
            if (span := grid.span(before, size)) is None:
                return None
            digits += span
        spec.append(digits)
    return tuple(spec)


def _operations(op: ir.Operation) -> Iterator[ir.Operation]:
    for region in op.regions:
        for block in region:
            for inner in block:
                yield inner.operation
                yield from _operations(inner.operation)


def _spelled(spec: Spec, grid: Grid) -> str:
    """In Shardy's syntax, where neighbouring digits of one mesh axis must be one sub-axis."""
    starts = [math.prod(grid.sizes[:place]) for place in range(len(grid.sizes))]

    def axes(digits: specs.Digits) -> Iterator[str]:
        runs: list[list[specs.Digit]] = []
        for digit in digits:
            is_next = runs and math.prod(runs[-1][-1]) == digit.before
            if is_next and digit.before not in starts:
                runs[-1].append(digit)
            else:
                runs.append([digit])
        for run in runs:
            place, size = bisect.bisect(starts, run[0].before) - 1, specs.parts(tuple(run))
            part = f":({run[0].before // starts[place]}){size}" * (size != grid.sizes[place])
            yield f'"{grid.names[place]}"{part}'

    return ", ".join("{" + ", ".join(axes(digits)) + "}" for digits in spec)


def _shape(value: ir.Value) -> tuple[int, ...]:
    return tuple(getattr(value.type, "shape", ()))


def _computed(op: ir.Operation) -> list[int]:
    """The places of the results of `op`, but for those that a loop only passes on."""
    if op.name != "stablehlo.while":
        return list(range(len(op.results)))
    body = op.regions[1].blocks[0]
    pairs = zip(body.arguments, body.operations[len(body.operations) - 1].operands, strict=True)
    return [place for place, (given, returned) in enumerate(pairs) if given != returned]


def _matched(op: ir.Operation, decisions: Collection[Decided]) -> dict[int, Spec]:
    """The decision for each result of `op` that has a clear one.

    XLA drops a loop's unused results, and moves last those that it only passes on. So results are
    matched by their shapes, and then by their order.
    """
    matched: dict[int, Spec] = {}
    computed = _computed(op)
    for shape in {decided.shape for decided in decisions}:
        places = [place for place in computed if _shape(op.results[place]) == shape]
        found = sorted((d.index, d.spec) for d in decisions if d.shape == shape)
        if len({spec for _, spec in found}) == 1:
            matched |= dict.fromkeys(places, found[0][1])
        elif len({index for index, _ in found}) == len(found) >= len(places):
            matched |= {place: spec for place, (_, spec) in zip(places, found, strict=False)}
    return matched


def _fix_decisions(jit: Jit, module: ir.Module, mesh: str, grid: Grid) -> None:
    """Gives the numbered instructions the shardings that XLA gives them."""
    module.operation.write_bytecode(code := io.BytesIO())
    copy = ir.Module.parse(code.getvalue())
    for op in [op for op in _operations(copy.operation) if _OPERAND in op.attributes]:
        op.erase()
    ours, theirs = (
        [op for op in _operations(m.operation) if _RESULTS in op.attributes] for m in (module, copy)
    )
    for label, op in enumerate(theirs):
        op.location = ir.Location.name(f"{rehearsal.LABEL}{label}")
    found = collections.defaultdict[int, set[Decided]](set)
    for decided in rehearsal.decisions(jit, copy, grid):
        found[decided.label].add(decided)
    for label, op in enumerate(ours):
        if (fixed := _matched(op, found[label])) and "sdy.sharding" not in op.attributes:
            each = (
                _spelled(fixed[i], grid) if i in fixed else ", ".join(["{?}"] * len(_shape(result)))
                for i, result in enumerate(op.results)
            )
            text = ", ".join(f"<@{mesh}, [{dimensions}]>" for dimensions in each)
            op.attributes["sdy.sharding"] = ir.Attribute.parse(f"#sdy.sharding_per_value<[{text}]>")


def propagate(top: Body, avals: Sequence[jax.core.AbstractValue], jit: Jit) -> Shardings | None:
    """The shardings of a program, or None if it has no mesh of several devices."""
    values: list[Value] = []
    module = jit.draft(tree.traced(functools.partial(_numbered, top, values), avals))
    with module.context:
        if not (meshes := _meshes(module)):
            return None
        name, grid = next(iter(meshes.items()))
        if jit.compiler is not None:
            _fix_decisions(jit, module, name, grid)
        stablehlo.register_stablehlo_passes()
        passmanager.PassManager.parse(_PIPELINE).run(module.operation)
        meshes = _meshes(module)
        read = functools.cache(lambda attribute: _spec(attribute, meshes, grid))
        found: dict[Value, Spec | None] = {}
        for number, attribute in _shardings(module):
            value = values[number]
            whole = specs.replicated(len(value.shape))
            spec = whole if attribute is None else read(attribute)
            if spec is not None and not specs.divides(value.aval.shape, spec):
                spec = None
            # Shardy gives each user of a constant its own copy, and they may differ.
            found[value] = spec if found.get(value, spec) == spec else whole
    return Shardings(grid, found)
