"""Compiling only what has changed, without needing ninja or make."""

import hashlib
import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


class BuildError(Exception):
    pass


def run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise BuildError(f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}")


def compile_stale(commands, folder):
    """Takes each source's compiler and flags, and returns the objects."""
    jobs = int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(lambda job: _compile(*job, Path(folder)), commands.items()))


def _compile(source, command, folder):
    source = Path(source)
    output = folder.joinpath(*source.parts[-3:-1], f"{source.stem}.o")
    stamp = output.with_suffix(".stamp")
    command = [*map(str, command), "-MMD", "-c", str(source), "-o", str(output)]
    if not (stamp.exists() and stamp.read_text() == _state(command, output)):
        output.parent.mkdir(parents=True, exist_ok=True)
        stamp.unlink(missing_ok=True)
        run(command)
        stamp.write_text(_state(command, output))
    return str(output)


def _state(command, output):
    rule = output.with_suffix(".d").read_text().replace("\\\n", " ")
    inputs = [Path(name) for name in shlex.split(rule.partition(": ")[2])]
    # A compiler named by its path may itself have been edited.
    return " ".join(command) + digest([Path(command[0]), *inputs])


def digest(paths):
    found = hashlib.sha256()
    for path in paths:
        found.update(os.fsencode(path) + (path.read_bytes() if path.is_file() else b""))
    return found.hexdigest()
