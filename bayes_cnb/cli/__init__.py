"""The `bayes-cnb` command. Results go to standard output, and messages to standard error.

Commands use the package's lazy exports, so `--help` imports no numerical library.
"""

import atexit
import gc
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from cyclopts import App, CycloptsError, Parameter

from bayes_cnb._runtime.errors import InputError
from bayes_cnb._runtime.output import validate_output_path
from bayes_cnb.cli import assessing, fitting, forecasting
from bayes_cnb.cli.options import print_message

_GC_ALLOCATION_THRESHOLD = 100_000
_INPUT_ERROR_STATUS = 1
_USAGE_ERROR_STATUS = 2
_INTERRUPT_STATUS = 130

COMMANDS: tuple[Callable[..., int | None], ...] = (
    fitting.demo,
    fitting.simulate,
    fitting.fit,
    forecasting.predict,
    forecasting.explain,
    forecasting.caseload,
    forecasting.marginal,
    forecasting.contrast,
    forecasting.export,
    assessing.evaluate,
    assessing.diagnose,
    assessing.report,
    assessing.drift,
)

app = App(
    name="bayes-cnb",
    help="Predict how long a spell will last, from data in which many have not ended.\n\n"
    "Start with `bayes-cnb demo`. Each command has its own --help.",
    help_format="plaintext",
    default_parameter=Parameter(negative=(), json_list=False, allow_repeating=True),
)
app.register_install_completion_command()
for index, command in enumerate(COMMANDS):
    app.command(command, sort_key=index)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 0, or 1 for bad input, 2 for bad usage, 3 for drift, 130 on SIGINT."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)

    def print_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
        print_message(f"warning: {replace_parameter_names(str(message), arguments)}")

    # The garbage collector would traverse the libraries' objects during imports and at shutdown.
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)
    status = 0
    # SIGTERM raises KeyboardInterrupt, so that temporary files are deleted.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = print_warning
            sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
            command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
            _validate_outputs(bound.arguments)
            status = command(*bound.args, **bound.kwargs) or 0
            sys.stdout.flush()
    except BrokenPipeError:  # the consumer, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except CycloptsError as error:
        return _report_error(f"{str(error).rstrip('.')}. See --help.", _USAGE_ERROR_STATUS)
    except (InputError, OSError) as error:
        return _report_error(replace_parameter_names(str(error), arguments))
    except MemoryError:
        return _report_error("out of memory. Use fewer rows, features or draws.")
    except KeyboardInterrupt:
        return _report_error("interrupted; no output file was changed.", _INTERRUPT_STATUS)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return status if arguments else _USAGE_ERROR_STATUS


def replace_parameter_names(message: str, arguments: Sequence[str]) -> str:
    """Replace each backticked parameter in `message` by its flag in the command of `arguments`.

    A name that is not an option of that command is left unchanged.
    """
    _, (*_, command_app), _ = app.parse_commands(arguments)
    if command_app.default_command not in COMMANDS:
        return message
    flags = {
        f"`{option.field_info.name}`": option.name
        for option in command_app.assemble_argument_collection()
        if option.name.startswith("--")
    }
    return re.sub(r"`\w+`", lambda match: flags.get(match[0], match[0]), message)


def _validate_outputs(arguments: Mapping[str, Path]) -> None:
    """Raise, before any work is done, if an output path is invalid or is one of the inputs."""
    input_paths = [path for name in ("model", "file") if (path := arguments.get(name))]
    output_paths = [path for name in ("output", "plot") if (path := arguments.get(name))]
    for output_path in output_paths:
        target = validate_output_path(output_path)
        for input_path in input_paths:
            if target.exists() and input_path.exists() and target.samefile(input_path):
                raise InputError(
                    f"the output would overwrite the input {input_path}. Give another name."
                )


def _report_error(message: str, status: int = _INPUT_ERROR_STATUS) -> int:
    """Print `message` as an error, and return the exit `status`."""
    print_message(f"error: {message}")
    return status
