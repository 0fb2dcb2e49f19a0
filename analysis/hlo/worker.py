"""A child process that runs jaxlib's parsers, which abort on some malformed modules.

It is run as a script and imports neither JAX nor this package, so that it starts quickly. That is
why its private imports are here: JAX has no public parser for HLO text, and no public conversion
from StableHLO to HLO.

Requests and replies are frames: a flag, a length and that many bytes. A request's flag says that
its text is StableHLO. A reply's says that it holds an `HloModuleProto` and not an error message.
"""

import contextlib
import struct
import sys
from typing import IO

_HEADER = struct.Struct("<?Q")


def write_frame(stream: IO[bytes], flag: bool, payload: bytes) -> None:
    stream.write(_HEADER.pack(flag, len(payload)))
    stream.write(payload)
    stream.flush()


def read_frame(stream: IO[bytes]) -> tuple[bool, bytes] | None:
    """Returns the next frame, or None if the other side has gone."""
    header = stream.read(_HEADER.size)
    if len(header) < _HEADER.size:
        return None
    flag, length = _HEADER.unpack(header)
    payload = stream.read(length)
    return (flag, payload) if len(payload) == length else None


def _serve() -> None:
    from jaxlib import _hlo, _jax  # type: ignore[attr-defined]

    with contextlib.suppress(ImportError):  # Windows has no `resource`, and no core dumps.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def parse(is_stablehlo: bool, text: bytes) -> bytes:
        if not is_stablehlo:
            return _hlo.hlo_module_from_text(text.decode()).as_serialized_hlo_module_proto()
        return _jax.mlir.mlir_module_to_xla_computation(
            text, use_tuple_args=False, return_tuple=False
        ).as_serialized_hlo_module_proto()

    write_frame(sys.stdout.buffer, True, b"")  # Ready: from here on, a crash is the text's fault.
    while request := read_frame(sys.stdin.buffer):
        try:
            reply = True, parse(request[0], request[1])
        except UnicodeDecodeError as error:  # The message quotes a part of a character.
            reply = False, bytes(error.object)
        except (RuntimeError, ValueError, MemoryError) as error:
            reply = False, str(error).encode()
        write_frame(sys.stdout.buffer, *reply)


if __name__ == "__main__":
    _serve()
