"""One function per subcommand. Its docstring is its help, and it returns the exit status."""

import argparse
import inspect
import itertools
import os
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from normc.bounds import Box, enclose, enclose_differentials
from normc.bounds.graphs import DIRECTIONS
from normc.checking import compare
from normc.checking.samples import sample_inputs
from normc.checking.timing import op_by_op, seconds_per_call
from normc.cli.array_files import check_destination, write_arrays
from normc.cli.program import Program, files_in, load_program, read_arguments
from normc.cli.streaming import stream
from normc.files import replacing, write_text
from normc.jit.kernel import compile_graph
from normc.programs import PROGRAMS
from normc.tracing.trace import signature_text
from normc_codegen.names import Namespace
from normc_codegen.schedule.scheduler import schedule
from normc_codegen.targets.native.segments import loops_text
from normc_ir.core.errors import ArgumentError, NormcError
from normc_ir.core.graph import Graph
from normc_ir.core.sizes import resolve
from normc_ir.interpreter import bind_arguments
from normc_ir.passes.derivatives import GRADIENT, TANGENT, jvp, vjp
from normc_ir.passes.simplify import optimize

_BENCH_ELEMENTS = 2**20


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a non-negative integer, got {text!r}")
    return int(text)


def _refuse_overwriting(options: argparse.Namespace) -> None:
    """Only `run` may replace a file that it reads, and only one array by its result."""
    output = Path(getattr(options, "output", None) or "")
    sources = {options.program.rsplit(":", 1)[0]: "the program's own file"}
    sources |= dict.fromkeys(files_in(options.arguments), "a file that holds an input")
    if options.run is run and output.suffix.lower() == ".npy":
        sources = {
            path: kind for path, kind in sources.items() if not path.lower().endswith(".npy")
        }
    for path, kind in sources.items():
        if os.path.isfile(path) and os.path.isfile(output) and output.samefile(path):
            raise ArgumentError(f"--output must not be {kind}, got {output}")


def _program(options: argparse.Namespace, values: dict[str, Any] | None = None) -> Program:
    _refuse_overwriting(options)
    values = read_arguments(options.arguments) if values is None else values
    if not (options.jvp or options.vjp):
        if options.wrt is not None:
            raise ArgumentError("--wrt needs --jvp or --vjp")
        return load_program(options.program, values)
    seeds = {
        name: values.pop(name) for name in list(values) if name.startswith((TANGENT, GRADIENT))
    }
    program = load_program(options.program, values)
    wrt = None if options.wrt is None else [name.strip() for name in options.wrt.split(",")]
    graph = (jvp if options.jvp else vjp)(program.graph, wrt)
    return attrs.evolve(program, graph=graph, given=program.given | seeds)


def _show(text: str, path: str | None) -> int:
    text = text.rstrip("\n") + "\n"
    if path is None:
        print(text, end="")
    else:
        write_text(path, text)
    return 0


def _output_names(graph: Graph) -> list[str]:
    scope = Namespace()
    return [scope.claim(node.name or "y") for node in graph.outputs]


def list_programs(options: argparse.Namespace) -> int:
    """List the built-in programs, or the norms in an ONNX model."""
    if options.model:
        from normc.interop.onnx.finding import Norm, survey

        indices = itertools.count()
        for norm in survey(options.model):
            if isinstance(norm, Norm):
                types = " and ".join(str(node.type) for node in norm.graph.inputs)
                place = f" in {norm.subgraph}" if norm.subgraph else ""
                print(f"{next(indices)}: {norm.kind} of {types}, {norm.name}{place}")
            else:
                print(f"-: {norm}")
        return 0
    for program in PROGRAMS.values():
        print(f"{signature_text(program)}\n    {inspect.getdoc(program)}")
    return 0


def show_ir(options: argparse.Namespace) -> int:
    """Print a program's graph, optimized graph, schedule, loops or drawing."""
    graph = _program(options).graph
    if options.dot:
        return _show(graph.to_dot(), options.output)
    if options.loops:
        return _show(loops_text(graph), options.output)
    shown = schedule(graph) if options.schedule else optimize(graph) if options.optimized else graph
    return _show(str(shown), options.output)


def emit(options: argparse.Namespace) -> int:
    """Write a program as a standalone Python file, or as ONNX if FILE ends in .onnx."""
    if (options.output or "").lower().endswith(".onnx"):
        from normc.onnx import export

        model = export(_program(options).graph)
        with replacing(options.output) as temporary:
            temporary.write_bytes(model.SerializeToString())
        return 0
    return _show(compile_graph(_program(options).graph, options.target).source, options.output)


def check(options: argparse.Namespace) -> int:
    """Compare the kernel or a saved file with the interpreter, on given or seeded arrays."""
    if options.file is not None and options.target != "numpy":
        raise ArgumentError(f"--file is checked as it is, got --target {options.target} as well")
    program = _program(options)
    arrays = program.arrays() if program.given else []
    kernel = compile_graph(program.graph, options.target) if options.file is None else options.file
    report = compare.check(kernel, *arrays, against=program.graph, seed=options.seed)
    print(report)
    return 0 if report.ok else 1


def run(options: argparse.Namespace) -> int:
    """Run a program on arrays from .npy and .npz files."""
    program = _program(options)
    outputs = program.graph.outputs
    check_destination(options.output, len(outputs))
    kernel = compile_graph(program.graph, options.target)
    if options.output.lower().endswith(".npy"):
        stream(kernel, program, options.output)
        return 0
    results = kernel(*program.arrays())
    names = _output_names(program.graph)
    write_arrays(
        options.output, dict(zip(names, results if outputs[1:] else [results], strict=True))
    )
    return 0


def _bench_sizes(graph: Graph, words: list[str]) -> dict[str, int]:
    """Sizes that are not given are made equal, and large enough for about a million elements."""
    symbols = [source.symbol for source in graph.size_sources]
    given = {}
    for word in words:
        name, _, value = word.partition("=")
        if name not in symbols or not value.isdecimal():
            raise ArgumentError(
                f"--size must be NAME=INTEGER with a name among {symbols}, got {word!r}"
            )
        given[name] = int(value)
    for power in range(21):
        sizes = dict.fromkeys(symbols, 2**power) | given
        if any(resolve(node.shape.size, sizes) >= _BENCH_ELEMENTS for node in graph.nodes):
            break
    return sizes


def bench(options: argparse.Namespace) -> int:
    """Time the kernel beside the same program run op by op in NumPy."""
    program = _program(options)
    graph = program.graph
    if program.given:
        arrays, sizes = bind_arguments(graph, program.arrays())
    else:
        sizes = _bench_sizes(graph, options.size)
        arrays = sample_inputs(graph, sizes, np.random.default_rng(0))
    kernel = compile_graph(graph, options.target)
    if not (report := compare.check(kernel, *arrays)).ok:
        print(report)
        return 1
    plain, fast = (seconds_per_call(f, *arrays) for f in (op_by_op(graph, sizes), kernel))
    shapes = (f"{name}{list(x.shape)}" for name, x in zip(graph.input_names, arrays, strict=True))
    print(f"{graph.name}({', '.join(shapes)})")
    print(f"  NumPy, op by op {plain * 1e6:12.1f} us")
    print(f"  {f'{kernel.target} kernel':15} {fast * 1e6:12.1f} us   {plain / fast:.1f}x")
    return 0


def _take_boxes(values: dict[str, Any]) -> dict[str, Box]:
    """Make a box of each pair x_lo and x_hi. The lower end stays behind as x, to give its type."""
    boxes = {}
    for name in dict.fromkeys(key[:-3] for key in values if key.endswith(("_lo", "_hi"))):
        if name in values or not {f"{name}_lo", f"{name}_hi"} <= values.keys():
            raise ArgumentError(f"give either {name}, or both {name}_lo and {name}_hi")
        values[name] = values.pop(f"{name}_lo")
        try:
            boxes[name] = Box(values[name], values.pop(f"{name}_hi"))
        except NormcError as error:
            raise ArgumentError(f"{name}: {error}") from None
    return boxes


def bounds(options: argparse.Namespace) -> int:
    """Enclose a program's value over boxes x_lo..x_hi and, given left, its differentials."""
    values = read_arguments(options.arguments)
    boxes = _take_boxes(values)
    directions = {name: boxes.get(name, values.pop(name)) for name in DIRECTIONS if name in values}
    if options.program in PROGRAMS and np.array_equal(values.get("eps"), 0):  # type: ignore[arg-type]
        raise ArgumentError("eps must be positive, got 0")
    check_destination(options.output, 2)
    program = _program(options, values)
    graph = program.graph
    inputs = attrs.evolve(program, given=program.given | boxes).arrays()
    if directions:
        found = enclose_differentials(
            graph, *inputs, method=options.method, **{"left": None} | directions
        )
    else:
        found = enclose(graph, *inputs, method=options.method)
    arrays: dict[str, Any] = {}
    for name, result in zip(
        _output_names(graph), found if graph.outputs[1:] else [found], strict=True
    ):
        for part, box in (result._asdict() if directions else {"value": result}).items():
            key = f"{name}_{part}" if graph.outputs[1:] else part
            arrays |= {f"{key}_lo": box.lo, f"{key}_hi": box.hi}
            print(f"{key}: greatest width {box.width.max(initial=0):.3g}")
    write_arrays(options.output, arrays)
    return 0
