"""Whether the installed packages are the ones that ortserve, and those beside it, ask for."""

from collections.abc import Iterator
from importlib import metadata

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name


def conflicts() -> list[str]:
    """Each unmet requirement that is ortserve's, or is another package's on one of the same.

    pip installs a package even where that breaks another, and says so only once.
    """
    installed: dict[str, metadata.Distribution] = {}
    for package in metadata.distributions():
        installed.setdefault(canonicalize_name(package.name or ""), package)
    ours = {canonicalize_name(each.name) for each in _requirements(installed["ortserve"])}
    found = []
    for name, package in sorted(installed.items()):
        for wanted in _requirements(package):
            key = canonicalize_name(wanted.name)
            version = installed[key].version if key in installed else None
            met = version and wanted.specifier.contains(version, prereleases=True)
            # ONNX Runtime has two wheels, of which either will do. They have a check of their own.
            if key in ours and not met and (version or not key.startswith("onnxruntime")):
                needs = f"{wanted.name}{wanted.specifier}"
                state = f"{version} is installed" if version else "it is not installed"
                found.append(f"{name} needs {needs}, and {state}: pip install '{needs}'")
    return found


def _requirements(package: metadata.Distribution) -> Iterator[Requirement]:
    for line in package.requires or ():
        try:
            requirement = Requirement(line)
        except InvalidRequirement:
            continue
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            yield requirement
