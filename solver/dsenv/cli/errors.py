"""The one place where exceptions become messages and exit statuses."""

from __future__ import annotations

import atexit
import contextlib
import errno
import os
import shlex
import signal
import sys
from typing import NoReturn

import click

from dsenv.cli.terminal import print_json, say
from dsenv.errors import ChoiceError, DsenvError, InputError, surroundings_error
from dsenv.masking import redact

INTERRUPTED = 130


class _OwnFault(DsenvError):
    exit_status = os.EX_SOFTWARE


def _as_dsenv_error(error: Exception) -> DsenvError:
    if isinstance(error, ChoiceError) and error.names:
        return InputError(error.code, error.message, "Name one:" + "".join(map(_command_with, error.names)))
    if isinstance(error, DsenvError):
        return error
    if isinstance(error, click.ClickException):
        context = getattr(error, "ctx", None)
        return InputError("usage", error.format_message(), f"See `{context.command_path} --help`." if context else "")
    if isinstance(error, OSError):
        where = f": {error.filename}" if error.filename else ""
        code = "permission-denied" if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS) else "system-error"
        return surroundings_error(code, f"{error.strerror or error}{where}.")
    hint = "This is a fault in dsenv. Please report it, with the output of the same command under DSENV_DEBUG=1."
    return _OwnFault("internal", f"{type(error).__name__}: {error}", hint)


def _command_with(env: str) -> str:
    """Return the command that was given, with this environment, on a line of its own."""
    words = sys.argv[1:]
    if "--env" in words:
        del words[words.index("--env") : words.index("--env") + 2]
    words = [word for word in words if not word.startswith("--env=")]
    after_command = next((at for at, word in enumerate(words, 1) if not word.startswith("-")), 0)
    return "\n  " + shlex.join(["dsenv", *words[:after_command], "--env", env, *words[after_command:]])


def _terminated(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)  # unwinds, so that children are stopped and drafts removed


def run_guarded(command: click.Command, name: str) -> NoReturn:
    """Run the command and exit with its status. Any exception becomes a message, never a traceback."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # not under nohup
            signal.signal(number, _terminated)
    try:
        status = command.main(prog_name=name, standalone_mode=False)
        sys.stdout.flush()
    except (KeyboardInterrupt, click.Abort):
        say("error", "Interrupted.")
        status = INTERRUPTED
    except click.exceptions.NoArgsIsHelpError as help_only:
        help_only.show()
        status = InputError.exit_status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    except Exception as raised:
        if os.environ.get("DSENV_DEBUG"):
            import traceback

            click.echo(redact(traceback.format_exc()), err=True)
        error = _as_dsenv_error(raised)
        say("error", error.message, error.code)
        if error.hint:
            say("hint", error.hint)
        if "--json" in sys.argv[1:]:
            with contextlib.suppress(OSError):
                print_json({"error": {"code": error.code, "message": error.message, "hint": error.hint}})
        status = error.exit_status
    _leave(status or 0)


def _leave(status: int) -> NoReturn:
    """A request that py-rattler has given up may still call into Python, and crash it if it is shutting down."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # it is reported already, and Python would try again as it ends
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    if "rattler" not in sys.modules:
        sys.exit(status)
    atexit._run_exitfuncs()
    os._exit(status)
