"""The `count-token` command. It imports no heavy library until a model is needed, so --help answers at once."""

import json
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout

from ..core.errors import InvalidInputError, is_out_of_memory
from . import commands
from .arguments import create_parser
from .bench.arguments import add_benchmark_parsers
from .output import OUT_OF_MEMORY_MESSAGE

EXIT_ERROR = 2
EXIT_UNVERIFIED = 3
EXIT_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, or else in sys.argv, and return its exit status."""
    parser, subparsers = create_parser()
    add_benchmark_parsers(subparsers)
    _silence_libraries()
    try:
        options = parser.parse_args(arguments)
        with redirect_stdout(sys.stderr):  # libraries print
            data, text = commands.COMMANDS[options.command](options)
        if data:
            print(json.dumps(data) if options.json else text, flush=True)
    except (InvalidInputError, OSError) as error:
        return _report_error(str(error))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return _report_error(OUT_OF_MEMORY_MESSAGE)
    except KeyboardInterrupt:
        os._exit(EXIT_INTERRUPTED)  # a normal exit would wait for the threads of a download
    if data.get("errors"):
        return _report_error(" ".join(dict.fromkeys(entry["error"] for entry in data["errors"])))
    return EXIT_UNVERIFIED if data.get("verified") is False else 0


def _silence_libraries() -> None:
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.simplefilter("ignore", append=True)  # filters that were set explicitly take precedence


def _report_error(message: str) -> int:
    print("count-token:", " ".join(message.split()), file=sys.stderr)
    return EXIT_ERROR
