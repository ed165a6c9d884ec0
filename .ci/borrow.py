"""Link into a site-packages what its sparsesync requires with some extras, and nothing else."""

import sys
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def requirements(name: str, extras: set[str], seen: set[tuple[str, str]]) -> None:
    for extra in {"", *extras}:
        if (name, extra) not in seen:
            seen.add((name, extra))
            for needed in map(Requirement, distribution(name).requires or ()):
                if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                    requirements(needed.name, needed.extras, seen)


def main(site: Path, extras: set[str]) -> None:
    sys.path.insert(0, str(site))  # The requirements are those of the package under test.
    seen: set[tuple[str, str]] = set()
    requirements("sparsesync", extras, seen)
    for name in {name for name, _ in seen} - {"sparsesync"}:
        package = distribution(name)
        for top in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(str(package.locate_file(top)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), set(sys.argv[2].split(",")))
