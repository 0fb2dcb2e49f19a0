"""The command line that the example models share."""

import argparse
import functools
from collections.abc import Callable, Sequence

import fusion

type Transform = Callable[[Callable], Callable]


def unfused(fn: Callable) -> Callable:
    """The transform to compare with: it leaves the whole function to XLA."""
    return fn


def parser(description: str | None, has_strict: bool = True) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument("--backend", choices=["auto", "mosaic", "triton"], default="auto")
    result.add_argument("--interpret", action="store_true", help="run the kernels on a CPU")
    if has_strict:
        result.add_argument(
            "--strict", action="store_true", help="fail if a product is left to XLA"
        )
    return result


def fuser(options: argparse.Namespace) -> Transform:
    return functools.partial(
        fusion.fuse, backend=options.backend, interpret=options.interpret, strict=options.strict
    )


def compare_training(
    description: str | None,
    train: Callable[[Transform, int], list[float]],
    argv: Sequence[str] | None,
) -> None:
    """Trains with and without fusion from the same seed, and prints the losses side by side."""
    arguments = parser(description)
    arguments.add_argument("--steps", type=int, default=20)
    options = arguments.parse_args(argv)
    losses = zip(train(fuser(options), options.steps), train(unfused, options.steps), strict=True)
    print("step     fused   unfused")
    for step, (fused, plain) in enumerate(losses):
        print(f"{step:4} {fused:9.5f} {plain:9.5f}")
