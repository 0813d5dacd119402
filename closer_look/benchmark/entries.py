"""What a benchmark compares: a script of ours or yours with its flags, or a peer."""

import ast
import hashlib
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import common
from closer_look.script import SCRIPTS
from common import RunError, blame, require

PEERS = ["sb3_ppo", "sb3_trpo"]
OWN_FLAGS = {"--env", "--env-id", "--seed", "--total-timesteps", "--run-dir", "--resume", "--workers"}


def require_peers() -> None:
    require(find_spec("sb3_contrib"), "the peers are not installed: in the checkout, run pip install '.[benchmark]'")


def statements(path: Path) -> str:
    """A file's code, without its comments, docstrings and layout."""
    with blame(f"cannot read {path}", (SyntaxError, ValueError)):
        tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)


class Entry:
    """One of --scripts."""

    def __init__(self, text: str, label: str) -> None:
        require(text.strip(), "--scripts has an empty entry")
        with blame(f"cannot read the entry {text!r}", ValueError):
            name, *flags = shlex.split(text)
        for taken in OWN_FLAGS & {word.split("=")[0] for word in flags}:
            raise RunError(f"the benchmark sets {taken} itself: drop it from --scripts {text!r}")
        self.label, name = label, name.removesuffix(".py")
        if name in PEERS:
            require_peers()
            self.name, self.path = name, Path(__file__).with_name("peers.py")
            self.command, files = ["closer_look.benchmark.peers", name, *flags], [self.path]
        else:
            ours = find_spec(name) if name in SCRIPTS else None
            self.path = Path(str(ours.origin) if ours else f"{name}.py")
            require(self.path.is_file(), f"--scripts has {text!r}, but there is no file {self.path}")
            self.name, self.command, beside = self.path.stem, [str(self.path), *flags], self.path.with_name("common.py")
            files = [self.path, beside if beside.exists() else Path(common.__file__)]
        # Other code or flags make another run, so that no score outlives what earned it.
        self.digest = hashlib.sha256(repr([*map(statements, files), self.command[1:]]).encode()).hexdigest()[:10]

    def run_name(self, env: str, seed: int, steps: int) -> str:
        return re.sub(r"[^\w.-]+", "_", f"run__{env}__{self.name}-{self.digest}__{steps}__{seed}")


def read_entries(scripts: list[str], labels: list[str] | None) -> list[Entry]:
    require(len(labels or scripts) == len(scripts), "--labels needs one label for each of --scripts")
    entries = [Entry(text, label) for text, label in dict(zip(scripts, labels or scripts, strict=True)).items()]
    require(len({entry.label for entry in entries}) == len(entries), "--labels must differ")
    require(len({entry.digest for entry in entries}) == len(entries), "--scripts has the same code and flags twice")
    return entries
