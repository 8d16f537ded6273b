"""Other programs, run to their end."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


class Failed(Exception):
    pass


def run(*command, stdin=None, **options):
    """Returns the output. A failure raises `Failed`, with all that the program said."""
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, **options)
    if done.returncode:
        raise Failed(done.stdout + done.stderr)
    return done.stdout
