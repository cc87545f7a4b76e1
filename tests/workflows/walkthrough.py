"""Follows a page of the docs as a reader would: saves its files and types its commands."""

import os
import re
import shlex
import subprocess

# A block after "Save this as `PATH`:" is a file.
_BLOCK = re.compile(r"(?:as\s`([^`\n]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_GIT = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_ALLOW_PROTOCOL": "file",
    **{f"GIT_{role}_NAME": "test" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "test@example.invalid" for role in ("AUTHOR", "COMMITTER")},
}


def follow(page, folder, environ, skip=()):
    """Return the output. A command marked "# fails" must end with status 1, and any other with 0."""
    script = ["set -ex"]
    for path, language, text in _BLOCK.findall(page):
        if path:
            script.append(f"mkdir -p $(dirname {path}); printf %s {shlex.quote(text)} > {path}")
        elif language == "console":
            for command in re.findall(r"^\$ (.*)", text, re.MULTILINE):
                if not any(words in command for words in skip):
                    status = int("# fails" in command)
                    script.append(f"status=0; {{ {command}\n}} || status=$?; test $status = {status}")
    command = ["bash", "-c", "\n".join(script)]
    done = subprocess.run(command, cwd=folder, env=environ | _GIT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
