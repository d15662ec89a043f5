"""`python -m blockscale.te PROGRAM`: runs a program in which `transformer_engine` is blockscale.

Python starts anew, with the alias on `PYTHONPATH`. So the program is the real `__main__`, it can
set variables before torch is imported, and the processes that it starts have the alias too.
"""

import os
import subprocess
import sys
from importlib.machinery import PathFinder

from .alias.importer import SITE
from .alias.paths import ROOT

USAGE = """\
usage: python -m blockscale.te PROGRAM [ARGUMENT]...
       python -m blockscale.te -m MODULE [ARGUMENT]...

Runs a Python program in which `import transformer_engine` gives blockscale."""


def _interpreter_options(arguments: list[str]) -> list[str]:
    """Those before `-m blockscale.te`, such as the `-u` that torchrun passes."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]
    last = options.pop() if not module.startswith("-") else module.removesuffix("blockscale.te")
    return options if last == "-m" else [*options, last.removesuffix("m")]


def _check_alias_is_found(program: str) -> None:
    if sys.flags.ignore_environment:
        sys.exit("-E and -I hide PYTHONPATH; call blockscale.te.install() in the program instead")
    folder = os.getcwd() if program == "-m" else os.path.dirname(os.path.realpath(program))
    spec = PathFinder.find_spec(ROOT, [folder])
    if spec is not None and spec.origin is not None:
        sys.exit(f"Python would import {spec.origin}, and not blockscale; run from another folder")


def main(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    if not arguments or (arguments[0].startswith("-") and arguments[:-1][:1] != ["-m"]):
        print(USAGE, file=sys.stderr)
        sys.exit(2)
    _check_alias_is_found(arguments[0])
    folders = [str(SITE), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    command = [sys.executable, *_interpreter_options(arguments), *arguments]
    if os.name == "nt":  # its exec returns to the shell at once
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


if __name__ == "__main__":
    main(sys.argv[1:])
